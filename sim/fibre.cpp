// makecontext makes the stack, and _longjmp switches: swapcontext would make a system call every time.
#undef _FORTIFY_SOURCE  // whose longjmp refuses to change stacks

#include "sim/fibre.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdint>
#include <new>
#include <utility>

namespace imbrex::sim {
namespace {

constexpr std::size_t stack_bytes = 256 << 10, guard_bytes = 64 << 10;

thread_local Fibre* entering = nullptr;

}  // namespace

// NOLINTBEGIN(cert-err52-cpp)

Fibre::Fibre() : stack_(mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
  if (stack_ == MAP_FAILED) throw std::bad_alloc();
  mprotect(stack_, guard_bytes, PROT_NONE);
  // Stacks that all began at the same place in a page would fight for a few sets of the cache.
  static thread_local std::size_t made = 0;
  ucontext_t context;
  if (getcontext(&context) != 0) throw std::bad_alloc();
  context.uc_stack = {stack_, 0, stack_bytes - ++made % 61 * 576};
  context.uc_link = nullptr;
  makecontext(&context, enter, 0);
  entering = this;
  if (_setjmp(caller_) == 0) setcontext(&context);
}

Fibre::~Fibre() { munmap(stack_, stack_bytes); }

void Fibre::enter() {
  Fibre* const volatile self = entering;
  if (_setjmp(self->top_) != 0) {
    try {
      (*self->job_)();
    } catch (...) {
      self->failure_ = std::current_exception();
    }
    self->job_ = nullptr;
  }
  _longjmp(self->caller_, 1);
}

bool Fibre::has_on_stack(const void* address) const {
  return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(stack_) < stack_bytes;
}

void Fibre::start(const std::function<void()>& job) {
  job_ = &job;
  has_begun_ = false;
}

void Fibre::resume() {
  if (_setjmp(caller_) == 0) _longjmp(std::exchange(has_begun_, true) ? paused_ : top_, 1);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void Fibre::pause() {
  if (_setjmp(paused_) == 0) _longjmp(caller_, 1);
}

// NOLINTEND(cert-err52-cpp)

}  // namespace imbrex::sim
