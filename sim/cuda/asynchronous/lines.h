// What is happening to each 128 bytes of shared memory, and the accesses that clash with that.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

namespace imbrex::sim::cuda {

// Not a multiple of 1024, which a kernel must not count on.
constexpr std::uint32_t first_shared_address = 384;

// The pointer for an address of shared memory, whose bounds it checks.
char* shared_pointer(std::uint32_t address, int bytes);

class SharedLines {
 public:
  static constexpr std::uint32_t line_bytes = 128;

  // An ordinary access by the running thread, to any memory.
  void touch(const void* pointer, bool writes);
  void fence();

  // These take addresses of shared memory.
  void require_fenced(std::uint32_t address);
  void start_loading(std::uint32_t address);
  void finish_loading(std::uint32_t address);
  void start_reading(std::uint32_t address);
  void finish_reading(std::uint32_t address);

 private:
  struct Line {
    int readers = 0, unfenced_writes = 0;
    bool is_loading = false, is_written = false;
  };

  Line& at(std::uint32_t address);
  static void require_idle(const Line& line);
  static void require_landed(const Line& line);

  std::vector<Line> lines_;
  std::map<unsigned, std::vector<std::uint32_t>> unfenced_;  // by thread
};

}  // namespace imbrex::sim::cuda
