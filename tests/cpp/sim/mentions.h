#pragma once

#include <gtest/gtest.h>

namespace imbrex::test {

inline testing::AssertionResult mentions(const std::string& message, const std::string& part) {
  if (message.find(part) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the message was '" << message << "'";
}

}  // namespace imbrex::test
