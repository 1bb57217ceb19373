#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "imbrex/runtime.h"
#include "imbrex/tile/cuda/instructions.cuh"
#include "mentions.h"

namespace imbrex::test {

class Simulator : public testing::Test {
 protected:
  void SetUp() override { device = {}; }

  // The device may touch it.
  template <class T>
  T* allocate(Index count) {
    void* memory = workspace.take(count * sizeof(T));
    device.memory.push_back({memory, count * sizeof(T)});
    return static_cast<T*>(memory);
  }

  // Returns the fault's message, if there is one.
  std::string run(tile::cuda::Grid grid, const std::function<void()>& kernel) {
    try {
      device.launch(grid, kernel);
    } catch (const sim::Fault& fault) {
      return fault.what();
    }
    return "";
  }

  sim::cuda::Device& device = sim::cuda::device();
  HostWorkspace workspace;
};

}  // namespace imbrex::test
