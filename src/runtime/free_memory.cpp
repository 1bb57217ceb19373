// Reads how much more memory this process may take. A container or a batch job can have far less than its machine.
#if defined(_WIN32)
#include <windows.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

#include "imbrex/resident_weights.h"

namespace imbrex {

// The cache of weights asks from inside a product, which runs without Python's lock and so cannot call psutil.
#if defined(_WIN32)

Index free_memory_bytes() {
  MEMORYSTATUSEX status{};
  status.dwLength = sizeof status;
  GlobalMemoryStatusEx(&status);
  return static_cast<Index>(status.ullAvailPhys);
}

#elif defined(__APPLE__)

Index free_memory_bytes() {
  const auto value_of = [](const char* name) {
    Index value = 0;  // A narrower number fills its low bytes.
    std::size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
  };
  return value_of("hw.memsize") / 100 * value_of("kern.memorystatus_level");  // That is the free percentage.
}

#else

namespace {

// Returns the number after `name` in a file of names and numbers, or with no name, the file's first number.
std::optional<Index> number_in(const std::string& path, const std::string& name = "") {
  std::ifstream file(path);
  for (std::string word; !name.empty() && file >> word && word != name;) continue;
  Index number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

// Returns the least room in a control group and in those above it. The page cache counts as free, since it gives way.
Index room_in_group(const std::string& root, std::string path, const char* limit_file, const char* used) {
  Index room = std::numeric_limits<Index>::max();
  for (path += '/'; !path.empty();) {
    path.erase(path.rfind('/'));
    if (const std::optional<Index> limit = number_in(root + path + limit_file))
      room = std::min(room, *limit - number_in(root + path + "/memory.stat", used).value_or(0));
  }
  return room;
}

}  // namespace

Index free_memory_bytes() {
  Index bytes = number_in("/proc/meminfo", "MemAvailable:").value_or(0) << 10;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::size_t start = line.find(":/");
    if (start == std::string::npos) continue;
    const std::string path = line.substr(start + 1);
    if (line.rfind("0::", 0) == 0) {
      bytes = std::min(bytes, room_in_group("/sys/fs/cgroup", path, "/memory.max", "anon"));
    } else if (line.find(":memory:") != std::string::npos) {
      bytes = std::min(bytes, room_in_group("/sys/fs/cgroup/memory", path, "/memory.limit_in_bytes", "total_rss"));
    }
  }
  return std::max<Index>(bytes, 0);
}

#endif

}  // namespace imbrex
