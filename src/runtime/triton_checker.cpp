// Finds a Triton kernel's accesses out of bounds, its races and its deadlocks, for the target `checked`.
#include <algorithm>
#include <array>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/together.h"
#include "runtime/triton.h"

namespace imbrex::triton {
namespace {

// The bytes that an argument's elements take: runs of adjacent bytes, which its other axes repeat.
class Footprint {
 public:
  // Reads the words that Launch describes, and moves `words` past them.
  Footprint(std::uint64_t address, const std::uint64_t*& words)
      : address_(address), run_(static_cast<Index>(*words++)) {
    Index extent = run_;
    for (auto count = *words++; count > 0; --count, words += 2) {
      const auto size = static_cast<Index>(words[0]), stride = static_cast<Index>(words[1]);
      axes_.push_back({size, stride, extent});
      extent += (size - 1) * stride;
    }
    extent_ = extent;
  }

  bool is_known() const { return run_ >= 0; }
  Index extent() const { return extent_; }
  Index offset_of(const void* at) const { return static_cast<Index>(reinterpret_cast<std::uintptr_t>(at) - address_); }
  bool spans(const void* at, Index bytes) const { return offset_of(at) >= 0 && offset_of(at) <= extent_ - bytes; }
  bool has(const void* at, Index bytes) const { return spans(at, bytes) && has(offset_of(at), bytes, axes_.size()); }

 private:
  struct Axis {
    Index size, stride, inner_extent;
  };

  // Only axes that interleave or overlap leave more than one index to try.
  bool has(Index offset, Index bytes, std::size_t axes) const {  // NOLINT(misc-no-recursion)
    if (axes == 0) return offset + bytes <= run_;
    const auto [size, stride, inner_extent] = axes_[axes - 1];
    for (Index i = std::min(size - 1, offset / stride); i >= 0 && offset - i * stride < inner_extent; --i) {
      if (has(offset - i * stride, bytes, axes - 1)) return true;
    }
    return false;
  }

  std::uint64_t address_;
  Index run_, extent_;
  std::vector<Axis> axes_;
};

// Lets the threads of a cooperative launch run one at a time and in order, so that each run finds the same faults.
class Turns {
 public:
  explicit Turns(Index programs) : wakers_(programs), has_ended_(programs) {}

  // Returns false if the launch has failed.
  bool wait(Index program) {
    std::unique_lock lock(mutex_);
    wakers_[program].wait(lock, [&] { return current_ == program || failure_; });
    return !failure_;
  }

  void pass(bool has_ended) {
    const std::lock_guard lock(mutex_);
    has_ended_[current_] = has_ended;
    for (std::size_t tried = 0; tried < wakers_.size() && (tried == 0 || has_ended_[current_]); ++tried)
      current_ = (current_ + 1) % static_cast<Index>(wakers_.size());
    wakers_[current_].notify_one();
  }

  // Keeps the first exception, and wakes every program to end it.
  void fail() {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
    for (std::condition_variable& waker : wakers_) waker.notify_one();
  }

  const std::exception_ptr& failure() const { return failure_; }

 private:
  std::mutex mutex_;
  std::vector<std::condition_variable> wakers_;
  std::vector<bool> has_ended_;
  Index current_ = 0;
  std::exception_ptr failure_;
};

struct Access {
  const char* place = nullptr;
  Index program = 0;
  std::uint32_t releases = 0;  // Its program had made so many before it.
  AccessKind kind = AccessKind::read;
  bool follows_another = false;  // An unbroken series of atomics leads to it from one of another program.

  bool passes_on_to(Index other) const { return is_atomic() && (program != other || follows_another); }
  bool writes() const { return kind >= AccessKind::write; }
  bool is_atomic() const { return kind == AccessKind::atomic_read || kind == AccessKind::atomic_write; }
  std::string verb() const { return std::string(is_atomic() ? "atomically " : "") + (writes() ? "writes" : "reads"); }
};

// An element's last write, and the first read since then that its program has not released.
using History = std::array<Access, 2>;

constexpr std::uint64_t page_elements = 256, accesses_per_turn = 1024, most_idle = 10'000'000;

// What the programs of a launch share.
struct Record {
  const Launch& launch;
  const Description& kernel;
  std::vector<Footprint> footprints = {};
  std::unordered_map<std::uint64_t, std::array<History, page_elements>> pages = {};
  std::vector<std::uint32_t> releases = {};  // Each program that has started has a count.
  std::uint64_t idle = 0;                    // So many atomics in a row have changed nothing.
  Turns* turns = nullptr;

  History& history_of(const void* at, Index bytes) {
    const std::uint64_t element = reinterpret_cast<std::uintptr_t>(at) / bytes;
    return pages[element / page_elements * 16 + bytes][element % page_elements];
  }

  bool is_released(const Access& access) const { return releases[access.program] > access.releases; }
};

}  // namespace

struct Watch {
  Record& record;
  Index program;
  const char* place = "";
  std::vector<int> arguments = {};
  bool has_acquired = false;
  std::uint64_t accesses = 0;
  std::string fault = {};

  // Returns the text of what `test` throws, or null.
  template <class Test>
  const char* fault_in(Test test) noexcept try {
    test();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return "there is no memory for the record of its accesses";
  } catch (const std::exception& error) {
    return (fault = error.what()).c_str();
  }

  [[noreturn]] void report(const std::string& text) const { throw std::runtime_error(place + (": " + text)); }

  // Returns the argument that an address most likely belongs to, or -1.
  int owner_of(const void* at, Index bytes) const {
    int owner = arguments.empty() ? -1 : arguments.front();
    for (int other = 0; other < static_cast<int>(record.footprints.size()); ++other) {
      const bool may_be = arguments.empty() || std::count(arguments.begin(), arguments.end(), other) > 0;
      if (may_be && record.footprints[other].has(at, bytes)) owner = other;
    }
    return owner;
  }

  std::string element(const void* at, Index bytes) const {
    const int owner = owner_of(at, bytes);
    if (owner < 0) return "an element";
    const char* name = record.kernel.parameters.begin()[owner];
    return "element " + std::to_string(record.footprints[owner].offset_of(at) / bytes) + " of " + name;
  }

  void check_bounds(const void* at, Index bytes, const Access& now) const {
    const auto allows = [&](int argument) {
      return !record.footprints[argument].is_known() || record.footprints[argument].has(at, bytes);
    };
    if (arguments.empty() || std::any_of(arguments.begin(), arguments.end(), allows)) return;
    const Footprint& footprint = record.footprints[arguments.front()];
    report("out of bounds: it " + now.verb() + ' ' + element(at, bytes) +
           (footprint.spans(at, bytes) ? ", which lies in a gap that the view's strides leave"
                                       : ", which has " + std::to_string(footprint.extent() / bytes)));
  }

  // Another program's access is ordered before this one if that has released since, and this one has acquired.
  bool races(const Access& earlier, const Access& now) const {
    return earlier.place != nullptr && earlier.program != now.program && (earlier.writes() || now.writes()) &&
           !(earlier.is_atomic() && now.is_atomic()) && !(has_acquired && record.is_released(earlier));
  }

  void check(const void* at, Index bytes, AccessKind kind) const {
    History& history = record.history_of(at, bytes);
    const Access now{place, program, record.releases[program], kind, history[0].passes_on_to(program)};
    check_bounds(at, bytes, now);
    for (const Access& earlier : history) {
      if (races(earlier, now)) {
        report("a race: it " + now.verb() + ' ' + element(at, bytes) + ", which program " +
               text_of(record.launch.ids_of(earlier.program)) + ' ' + earlier.verb() + " at " + earlier.place);
      }
    }
    if (now.writes()) history = {now, now.is_atomic() ? history[1] : Access{}};
    if (!now.writes() && (history[1].place == nullptr || record.is_released(history[1]))) history[1] = now;
    if (!now.is_atomic()) record.idle = 0;
  }

  // The program may be waiting for another, so now and then it lets the others run.
  void take_turns() {
    if (record.turns == nullptr || ++accesses % accesses_per_turn != 0) return;
    record.turns->pass(/*has_ended=*/false);
    if (!record.turns->wait(program)) report("another program has failed");
  }
};

namespace {

const char* locate(Watch& watch, const char* place, const int* arguments, std::size_t count) {
  watch.place = place;
  return watch.fault_in([&] { watch.arguments.assign(arguments, arguments + count); });
}

const char* admit(Watch& watch, AccessKind kind, const void* first, Index bytes, Index stride, int count) {
  return watch.fault_in([&] {
    watch.take_turns();
    for (int j = 0; j < count; ++j) watch.check(static_cast<const char*>(first) + j * stride, bytes, kind);
  });
}

const char* admit_atomic(Watch& watch, AccessKind kind, Order order, const void* at, Index bytes) {
  return watch.fault_in([&] {
    watch.take_turns();
    Record& record = watch.record;
    const Access& last = record.history_of(at, bytes)[0];
    if ((order & acquire) != 0 && last.passes_on_to(watch.program)) watch.has_acquired = true;
    watch.check(at, bytes, kind);
    if ((order & release) != 0) ++record.releases[watch.program];
    if (++record.idle <= most_idle) return;
    watch.report(record.turns != nullptr ? "a deadlock: every program waits"
                                         : "a deadlock: it waits for a program that has not started. "
                                           "A barrier across the grid needs launch_cooperative_grid=True");
  });
}

void note_progress(Watch& watch) { watch.record.idle = 0; }

void run_watched(const Context& context, const Launch& launch, const Description& kernel, WatchedProgram* program) {
  Record record{launch, kernel};
  const std::uint64_t* words = launch.words + kernel.parameters.size();
  for (std::size_t i = 0; i < kernel.parameters.size(); ++i) record.footprints.emplace_back(launch.words[i], words);

  Temporaries temporaries(context);
  const Index count = launch.programs(),
              stride = launch.is_cooperative ? round_up(kernel.scratch_bytes, line_bytes) : 0;
  char* scratch = temporaries.take<char>(kernel.scratch_bytes + (count - 1) * stride);
  const auto run = [&](Index number) {
    Watch watch{record, number};
    record.releases.push_back(0);
    record.idle = 0;
    throw_if(program(launch, watch, scratch + number * stride, number), kernel);
  };
  if (!launch.is_cooperative) {
    for (Index number = 0; number < count; ++number) run(number);
    return;
  }
  Turns turns(count);
  record.turns = &turns;
  const auto run_in_turn = [&](Index number) {
    try {
      if (!turns.wait(number)) return;
      run(number);
      turns.pass(/*has_ended=*/true);
    } catch (...) {
      turns.fail();
    }
  };
  run_together(count, run_in_turn, [&] { turns.fail(); });
  if (turns.failure()) std::rethrow_exception(turns.failure());
}

}  // namespace

Checker checker() {
  const auto run = [](const Context& context, const Launch& launch, const Description& kernel,
                      WatchedProgram* program) {
    launch.failure->capture([&] { run_watched(context, launch, kernel, program); });
  };
  return {run, locate, admit, admit_atomic, note_progress};
}

}  // namespace imbrex::triton
