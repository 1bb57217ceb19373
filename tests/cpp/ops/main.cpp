#include <gtest/gtest.h>

#include <iostream>

#include "imbrex/runtime.h"

int main(int argc, char** argv) {
  constexpr int skipped = 77;
  testing::InitGoogleTest(&argc, argv);
  try {
    std::cout << "target: " << imbrex::target_name() << '\n';
  } catch (const std::runtime_error& error) {
    std::cout << error.what() << '\n';
    return std::string(error.what()).find("can run here") != std::string::npos ? skipped : 1;
  }
  return RUN_ALL_TESTS();
}
