// What the caller lends to an operator: threads and temporary memory.
#pragma once

#include "imbrex/tile/foreign.h"

namespace imbrex {

struct Threads {
  using Task = void (*)(Index begin, Index end, void* state);

  int count = 1;
  // Calls `task` on ranges that cover [0, workers), at the same time if it can, and waits for them. No task throws.
  Foreign<void(Index workers, Task task, void* state)> run = {};
  bool are_modelled = false;  // `run` times the workers one after another, so none may take another's tasks
};

// Memory aligned to 64 bytes, given back in the reverse order of taking, by the calling thread.
class Workspace {
 public:
  virtual ~Workspace() = default;
  virtual void* take(std::size_t bytes) = 0;  // It may throw std::bad_alloc.
  virtual void give_back() noexcept = 0;

  // Takes scratch memory for each worker of a parallel region, in one block. Its size grows with the number of threads
  // and not with the tensors, so a workspace may keep it apart.
  virtual void* take_for_workers(int workers, std::size_t bytes_each) { return take(workers * bytes_each); }

  // Takes memory for so many workers, or for the caller if that is zero. Any shared library may call this.
  void* lend(int workers, std::size_t bytes) { return lend_(*this, workers, bytes); }

 private:
  static void* take_either(Workspace& self, int workers, std::size_t bytes) {
    return workers == 0 ? self.take(bytes) : self.take_for_workers(workers, bytes);
  }

  Foreign<void*(Workspace&, int, std::size_t)> lend_ = take_either;
};

// `highest` and `high` are PyTorch's fp32 matmul precisions: `high` allows products about as accurate as TF32's.
// `int8` allows 8 bits in the products of linear layers on a CPU, and is `high` elsewhere.
enum class Precision : std::uint8_t { highest, high, int8 };

// Counts the multiply-adds of large products below Precision::highest, by the format that they ran in.
struct PrecisionCounts {
  Index narrow = 0;   // These ran in the narrowest format that was allowed and pays.
  Index guarded = 0;  // These ran in a wider one after all, to keep the error within its bound.
  Index int8 = 0;     // So many of `narrow` were in int8.
};

// What a matrix unit multiplies. e4m3 and e5m2 are the 8-bit floats, by their bits of exponent and of mantissa.
enum class NumberFormat : std::uint8_t { float32 = 0, e4m3 = 1, e5m2 = 2, bfloat16 = 3, int16 = 4, int8 = 5 };

class WeightCache;

namespace tile {
class PendingInput;
namespace cpu {
class RoundedInput;
}
}  // namespace tile

struct Context {
  Workspace* workspace = nullptr;
  Threads threads;
  void* stream = nullptr;  // Only a GPU has one.
  Precision precision = Precision::highest;
  PrecisionCounts* counts = nullptr;  // Matmuls add to these, if they are given.
  int gpu = -1;  // This CUDA device, if any, holds the tensors and the workspace. A call makes it current.
  // An 8-bit float makes `linear` and `linear_backward` on Hopper round gradients to it, and the rest to e4m3.
  NumberFormat fp8 = NumberFormat::float32;
  bool forces_int8 = false;  // Precision::int8 then rounds to 8 bits even where that is no faster.
  bool is_deterministic =
      true;  // Otherwise Hopper's attention adds up the queries' gradient in any order, and is faster.
  WeightCache* weight_cache = nullptr;  // If it is given, it keeps weights that a CPU has packed in a narrow format.

  // The library sets these for itself, round the products that read one input.
  tile::PendingInput* pending_input = nullptr;
  tile::cpu::RoundedInput* rounded_input = nullptr;
};

// Workspace that lasts to the end of a scope.
class Temporaries {
 public:
  explicit Temporaries(const Context& context) : workspace_(context.workspace) {}
  Temporaries(const Temporaries&) = delete;
  Temporaries& operator=(const Temporaries&) = delete;

  ~Temporaries() {
    for (; taken_ > 0; --taken_) workspace_->give_back();
  }

  template <class T>
  T* take(Index count) {
    void* memory = workspace_->lend(/*workers=*/0, static_cast<std::size_t>(count) * sizeof(T));
    ++taken_;
    return static_cast<T*>(memory);
  }

  template <class T>
  T* take_for_workers(int workers, Index count_each) {
    void* memory = workspace_->lend(workers, static_cast<std::size_t>(count_each) * sizeof(T));
    ++taken_;
    return static_cast<T*>(memory);
  }

 private:
  Workspace* workspace_;
  int taken_ = 0;
};

}  // namespace imbrex
