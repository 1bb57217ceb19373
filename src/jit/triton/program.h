// What every target's Program has. Each adds its own way to memory:
//   window                                how many elements of a store are computed before they are written
//   read(from), write(to, x)              one element, and gather(from) one of many
//   read(to, from, stride, count)         into a block, and write(to, stride, from, count) out of one
//   update(at, order, function)           an atomic read-modify-write, which returns the old value
//   observe(at, order)                    an atomic load
//   multiply(c, a, b, adds), transpose(to, from)  of floats
//   fetch_ahead(elements)                 a hint that so many elements' arithmetic comes next
#pragma once

#include <utility>

#include "jit/triton/library.h"
#include "jit/triton/numbers.h"

#ifdef __clang__
#define IMBREX_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define IMBREX_INDEPENDENT _Pragma("GCC ivdep")
#endif

// Inlines all that a loop calls, without which it is not vectorised.
#define IMBREX_WHOLE_LOOP [[gnu::flatten]] inline

namespace imbrex::triton {

class ProgramBase {
 public:
  ProgramBase(const Launch& launch, void* scratch) : launch_(launch), scratch_(static_cast<char*>(scratch)) {}

  i32 id(int axis) const { return ids_.of[axis]; }
  i32 count(int axis) const { return launch_.grid[axis]; }

  template <class Array>
  Array& block(Index offset) const {
    return *reinterpret_cast<Array*>(scratch_ + offset);
  }

  // Stops the program. `run` catches the fault, so it never leaves the module.
  [[noreturn]] void fail(const char* what) const { throw Fault{what, ids_}; }

  const Library& library() const { return *launch_.library; }

  // Runs the programs of the grid with these numbers, up to the first that fails.
  template <class Program, class... Parameters>
  Fault run(void (*kernel)(Program&, Parameters...), tile::Span numbers) try {
    for (Index number = numbers.first; number < numbers.end(); ++number) {
      ids_ = launch_.ids_of(number);
      call(kernel, std::index_sequence_for<Parameters...>{});
    }
    return {};
  } catch (const Fault& fault) {
    return fault;
  }

  static constexpr bool reaches_memory = false;  // whether a loop may read and write tensors where they lie

  static void fetch_ahead(int /*elements*/) {}

 private:
  template <class T>
  static T argument(u64 word) {
    if constexpr (std::is_pointer_v<T>) {
      return bitcast<T>(word);
    } else if constexpr (std::is_integral_v<T>) {
      return static_cast<T>(word);
    } else {
      return to<T>(bitcast<f64>(word));
    }
  }

  template <class Program, class... Parameters, std::size_t... Number>
  void call(void (*kernel)(Program&, Parameters...), std::index_sequence<Number...> /*numbers*/) {
    kernel(static_cast<Program&>(*this), argument<Parameters>(launch_.words[Number])...);
  }

  Launch launch_;
  char* scratch_;
  Ids ids_{};
};

}  // namespace imbrex::triton
