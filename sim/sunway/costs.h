// Every constant of the cycle model. "Measured" means by others, on a node with the same clocks, LDM and interface.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace imbrex::sim::sunway {

enum class Basis : std::uint8_t { measured, assumed };

struct Constant {
  const char* name;
  double value;
  Basis basis;
};

// A cost is in cycles, unless its name says otherwise.
struct Costs {
  Constant hertz{"clock", 2.25e9, Basis::measured};
  Constant read_rate{"bytes read per second", 47.8e9, Basis::measured};  // by a whole group
  Constant write_rate{"bytes written per second", 36e9, Basis::measured};
  Constant small_read{"small read", 441, Basis::measured};
  Constant small_write{"small write", 237, Basis::measured};
  Constant partial_line{"lines for a partly written one", 6, Basis::measured};  // two of them take 12 times as long
  Constant rma_latency{"RMA latency", 115, Basis::measured};  // with the next, a fit to the rates at three sizes
  Constant rma_rate{"RMA bytes per cycle", 25.6, Basis::measured};

  Constant broadcast{"broadcast", 1, Basis::assumed};         // in point-to-point RMAs; a core sends one at a time
  Constant strided_line{"strided DMA", 1, Basis::assumed};    // in lines, for each line that a row touches
  Constant issue{"issue of a transfer", 20, Basis::assumed};  // the first part of its latency
  Constant launch{"launch", 45000, Basis::assumed};           // 20 microseconds
  Constant barrier{"barrier", 150, Basis::assumed};
  Constant arithmetic{"arithmetic", 1, Basis::assumed};
  Constant division{"division and root", 16, Basis::assumed};
  Constant ldm_access{"LDM access", 1, Basis::assumed};  // also if it fills a vector with one float; twice if unaligned

  template <class Visit>
  void for_each(Visit visit) {
    for (Constant* constant :
         {&hertz, &read_rate, &write_rate, &small_read, &small_write, &partial_line, &rma_latency, &rma_rate,
          &broadcast, &strided_line, &issue, &launch, &barrier, &arithmetic, &division, &ldm_access})
      visit(*constant);
  }
};

constexpr int pipe_slack = 32;  // assumed: the cycles by which arithmetic and LDM accesses can drift apart
constexpr int line_bytes = 128;
constexpr int ldm_budget = 210 << 10;  // what programs are seen to use of the 256 KiB

}  // namespace imbrex::sim::sunway
