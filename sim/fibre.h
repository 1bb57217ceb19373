// A stack of its own for each simulated thread. One fibre runs at a time, until it chooses to pause.
#pragma once

#include <csetjmp>
#include <exception>
#include <functional>

namespace imbrex::sim {

class Fibre {
 public:
  Fibre();
  Fibre(const Fibre&) = delete;
  Fibre& operator=(const Fibre&) = delete;
  ~Fibre();

  // Abandons what it was doing, whose objects must need no destructor. `job` must outlive the run.
  void start(const std::function<void()>& job);

  // Runs it to its next pause or its end, and throws what it throws.
  void resume();

  // Only the fibre itself calls this.
  void pause();

  bool has_on_stack(const void* address) const;
  bool has_finished() const { return job_ == nullptr; }

 private:
  [[noreturn]] static void enter();

  void* stack_;
  std::jmp_buf top_{}, paused_{}, caller_{};
  const std::function<void()>* job_ = nullptr;
  bool has_begun_ = false;
  std::exception_ptr failure_;
};

}  // namespace imbrex::sim
