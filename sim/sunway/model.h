// The simulated chip, as its host sees it.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "sim/fault.h"
#include "sim/sunway/costs.h"

namespace imbrex::sim::sunway {

const Costs& costs();

// Returns the time of all launches so far. The management core's own time is not counted.
double modelled_seconds();

std::vector<std::string> assumed_costs();

// The others return to their usual values.
void double_costs(const std::vector<std::string>& names);

// There is one chip, whoever spawns on it.
std::mutex& chip_mutex();

}  // namespace imbrex::sim::sunway
