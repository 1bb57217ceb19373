// What the caller lends to an operator: threads and temporary memory.
#pragma once

#include "imbrex/tile/base.h"

namespace imbrex {

struct Threads {
  using Task = void (*)(Index begin, Index end, void* state);

  int count = 1;
  // Calls `task` on ranges that cover [0, workers), at the same time if it can, and waits for them.
  void (*run)(Index workers, Task task, void* state) = nullptr;
};

// Memory aligned to 64 bytes, given back in the reverse order of taking, by the calling thread.
class Workspace {
 public:
  virtual ~Workspace() = default;
  virtual void* take(std::size_t bytes) = 0;  // throws std::bad_alloc
  virtual void give_back() noexcept = 0;
};

// As PyTorch's fp32 matmul precision. `high` allows products that are about as accurate as TF32's.
enum class Precision : std::uint8_t { highest, high };

// Of the large products at Precision::high, in multiply-adds.
struct PrecisionCounts {
  Index narrow = 0;   // done in narrower numbers
  Index guarded = 0;  // done in float32 after all, to keep the error within its bound
};

// The 8-bit floats, by their bits of exponent and of mantissa.
enum class Fp8 : std::uint8_t { none, e4m3, e5m2 };

struct Context {
  Workspace* workspace = nullptr;
  Threads threads;
  void* stream = nullptr;  // for a GPU
  Precision precision = Precision::highest;
  PrecisionCounts* counts = nullptr;  // is added to, if there is one
  int gpu = -1;         // the CUDA device that holds the tensors and the workspace, if any; a call makes it current
  Fp8 fp8 = Fp8::none;  // for `linear` and `linear_backward` on Hopper: the format of gradients. The rest is in e4m3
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
    void* memory = workspace_->take(static_cast<std::size_t>(count) * sizeof(T));
    ++taken_;
    return static_cast<T*>(memory);
  }

 private:
  Workspace* workspace_;
  int taken_ = 0;
};

}  // namespace imbrex
