// Triton's programs on `checked`: one after another, with every access tested for its bounds and for races.
#pragma once

#include <algorithm>
#include <string>
#include <unordered_map>
#include <vector>

#include "jit/triton/blocks.h"
#include "jit/triton/memory.h"

namespace imbrex::triton {

class Program : public ProgramBase {
 public:
  static constexpr int window = 64;

  Program(const Launch& launch, const Description& kernel, void* scratch)
      : ProgramBase(launch, kernel.name, scratch), names_(kernel.parameters) {}

  void begin(Index number) {
    number_ = number;
    has_acquired_ = false;
    idle_ = 0;
    releases_.push_back(0);
  }

  // The Python line of the accesses that follow, and the arguments that they may touch, if that is known.
  void locate(const char* place, std::initializer_list<int> arguments) {
    place_ = place;
    arguments_ = arguments;
  }

  template <class T>
  T read(const T* from) {
    admit(from, sizeof(T), Kind::read);
    return *from;
  }

  template <class T>
  T gather(const T* from) {
    return read(from);
  }

  template <class T>
  void write(T* to, T x) {
    admit(to, sizeof(T), Kind::write);
    *to = x;
  }

  template <class T>
  void read(T* to, const T* from, Index stride, int count) {
    for (int j = 0; j < count; ++j) to[j] = read(from + j * stride);
  }

  template <class T>
  void write(T* to, Index stride, const T* from, int count) {
    for (int j = 0; j < count; ++j) write(to + j * stride, from[j]);
  }

  template <class T, class Function>
  T update(T* at, Order order, Function function) {
    synchronise(at, sizeof(T), order, Kind::atomic_write);
    const T old = std::exchange(*at, function(*at));
    if (bitcast<Bits<T>>(old) != bitcast<Bits<T>>(*at)) idle_ = 0;
    return old;
  }

  template <class T>
  T observe(const T* at, Order order) {
    synchronise(at, sizeof(T), order, Kind::atomic_read);
    return *at;
  }

  static void multiply(tile::TileMemory c, tile::TileMemory a, tile::TileMemory b) { multiply_plainly(c, a, b); }
  static void transpose(tile::TileMemory to, tile::TileMemory from) { transpose_plainly(to, from); }

 private:
  enum class Kind : u8 { read, atomic_read, write, atomic_write };

  struct Access {
    const char* place = nullptr;
    Index program = 0;
    u32 releases = 0;  // that its program had made before it
    Kind kind = Kind::read;

    bool writes() const { return kind >= Kind::write; }
    bool is_atomic() const { return kind == Kind::atomic_read || kind == Kind::atomic_write; }
    std::string verb() const { return std::string(is_atomic() ? "atomically " : "") + (writes() ? "writes" : "reads"); }
  };

  // An element's last write, and the first read since then that its program has not released.
  using History = std::array<Access, 2>;
  static constexpr u64 page_elements = 256, most_idle = 10'000'000;

  [[noreturn]] void report(const std::string& fault) const { fail((place_ + (": " + fault)).c_str()); }

  std::string describe(Index program) const {
    const auto [x, y, z] = ids_of(program).of;
    return '(' + std::to_string(x) + ", " + std::to_string(y) + ", " + std::to_string(z) + ')';
  }

  Index offset_in(int argument, const void* at) const {
    return bitcast<i64>(at) - bitcast<i64>(launch().words[argument]);
  }
  Index bytes_of(int argument) const { return bitcast<i64>(launch().words[names_.size() + argument]); }

  bool is_inside(int argument, const void* at, Index bytes) const {
    return offset_in(argument, at) >= 0 && offset_in(argument, at) + bytes <= bytes_of(argument);
  }

  std::string element(const void* at, Index bytes) const {
    int argument = arguments_.empty() ? -1 : arguments_.front();
    for (int other = 0; other < static_cast<int>(names_.size()); ++other) {
      const bool may_be = arguments_.empty() || std::count(arguments_.begin(), arguments_.end(), other) > 0;
      if (may_be && is_inside(other, at, bytes)) argument = other;
    }
    if (argument < 0) return "an element";
    return "element " + std::to_string(offset_in(argument, at) / bytes) + " of " + names_[argument];
  }

  bool is_released(const Access& access) const { return releases_[access.program] > access.releases; }

  // An earlier program's access is ordered before this one if it has released since, and this one has acquired.
  bool races(const Access& earlier, const Access& now) const {
    return earlier.place != nullptr && earlier.program != now.program && (earlier.writes() || now.writes()) &&
           !(earlier.is_atomic() && now.is_atomic()) && !(has_acquired_ && is_released(earlier));
  }

  History& history_of(const void* at, Index bytes) {
    const u64 element = bitcast<u64>(at) / bytes;
    return pages_[element / page_elements * 16 + bytes][element % page_elements];
  }

  void check_bounds(const void* at, Index bytes, const Access& now) const {
    const auto allows = [&](int argument) { return bytes_of(argument) < 0 || is_inside(argument, at, bytes); };
    if (arguments_.empty() || std::any_of(arguments_.begin(), arguments_.end(), allows)) return;
    report("out of bounds: it " + now.verb() + ' ' + element(at, bytes) + ", which has " +
           std::to_string(bytes_of(arguments_.front()) / bytes));
  }

  void admit(const void* at, Index bytes, Kind kind) {
    const Access now{place_, number_, releases_.back(), kind};
    check_bounds(at, bytes, now);
    History& history = history_of(at, bytes);
    for (const Access& earlier : history) {
      if (races(earlier, now)) {
        report("a race: it " + now.verb() + ' ' + element(at, bytes) + ", which program " + describe(earlier.program) +
               ' ' + earlier.verb() + " at " + earlier.place);
      }
    }
    if (now.writes()) history = {now, now.is_atomic() ? history[1] : Access{}};
    if (!now.writes() && (history[1].place == nullptr || is_released(history[1]))) history[1] = now;
    if (!now.is_atomic()) idle_ = 0;
  }

  void synchronise(const void* at, Index bytes, Order order, Kind kind) {
    const Access& last = history_of(at, bytes)[0];
    if ((order & acquire) != 0 && last.is_atomic() && last.program != number_) has_acquired_ = true;
    admit(at, bytes, kind);
    if ((order & release) != 0) ++releases_.back();
    if (++idle_ > most_idle) report("a deadlock: it waits for a program that has not started");
  }

  std::vector<const char*> names_;
  const char* place_ = "";
  std::vector<int> arguments_;
  Index number_ = 0;
  std::unordered_map<u64, std::array<History, page_elements>> pages_;
  std::vector<u32> releases_;  // by each program so far
  bool has_acquired_ = false;
  u64 idle_ = 0;  // atomics in a row that changed nothing
};

template <auto Kernel>
void run(const Context& context, const Launch& launch, const Description& kernel) {
  Temporaries temporaries(context);
  Program program(launch, kernel, temporaries.take<char>(kernel.scratch_bytes));
  for (Index number = 0; number < launch.programs(); ++number) {
    program.begin(number);
    program.run(Kernel, number);
  }
}

}  // namespace imbrex::triton
