// A score modifier runs inside fused attention. Its derivative is worked out for it.
#pragma once

#include <imbrex/language.h>

using namespace imbrex::language;

// ALiBi, within a sliding window.
struct WindowedAlibi : Scores {
  float heads, window;

  IMBREX_KERNEL auto operator()(auto score, Index head, auto query, auto key) const {
    const float slope = exp(-8.F * 0.693147181F * static_cast<float>(head + 1) / heads);  // 2^(-8 (head + 1) / heads)
    const auto distance = query - key;
    return where(distance < window, score - distance * slope, -infinity);
  }
};
