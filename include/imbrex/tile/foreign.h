// What passes between the library, its targets and users' kernels. Each of those is a shared library that may have a
// C++ runtime of its own, so no standard container and no exception may cross from one to another.
#pragma once

#include <cstdio>
#include <new>
#include <type_traits>

#include "imbrex/tile/errors.h"

namespace imbrex {

// A view of an array that the other side owns.
template <class T>
struct Items {
  const T* first = nullptr;
  std::size_t count = 0;

  const T* begin() const { return first; }
  const T* end() const { return first + count; }
  std::size_t size() const { return count; }
  const T& operator[](std::size_t number) const { return first[number]; }
};

// An exception as plain data. One side captures it, and the other raises it again.
class Failure {  // NOLINT(cppcoreguidelines-pro-type-member-init): to clear the message would slow every call
 public:
  template <class Function>
  void capture(Function function) noexcept {
    try {
      function();
    } catch (...) {
      note_current_exception();
    }
  }

  bool has_happened() const { return kind_ != Kind::none; }

  void raise() const {
    if (has_happened()) throw_again();
  }

 private:
  enum class Kind : std::uint8_t { none, argument, range, room, memory, other };

  [[gnu::noinline]] void note_current_exception() noexcept {
    const auto note = [this](Kind kind, const char* message) {
      kind_ = kind;
      std::snprintf(message_, sizeof message_, "%s", message);  // NOLINT(cert-err33-c): a long one is cut short
    };
    try {
      throw;
    } catch (const ArgumentError& error) {
      note(Kind::argument, error.what());
    } catch (const std::out_of_range& error) {
      note(Kind::range, error.what());
    } catch (const tile::TilesTooLarge& error) {
      note(Kind::room, error.what());
    } catch (const std::bad_alloc&) {
      note(Kind::memory, "");
    } catch (const std::exception& error) {
      note(Kind::other, error.what());
    } catch (...) {
      note(Kind::other, "an exception of an unknown type");
    }
  }

  [[noreturn, gnu::noinline]] void throw_again() const {
    switch (kind_) {
      case Kind::argument: throw ArgumentError(message_);
      case Kind::range: throw std::out_of_range(message_);
      case Kind::room: throw tile::TilesTooLarge(message_);
      case Kind::memory: throw std::bad_alloc();
      default: throw std::runtime_error(message_);
    }
  }

  Kind kind_ = Kind::none;
  char message_[2048];
};

// A pointer to a function that may throw, and that another shared library may call. The library that makes the pointer
// also supplies the code that captures the exception, and the caller raises it again.
template <class Function>
class Foreign;

template <class Result, class... Arguments>
class Foreign<Result(Arguments...)> {
 public:
  using Pointer = Result (*)(Arguments...);

  constexpr Foreign(Pointer function = nullptr) : function_(function) {}

  template <class Lambda, class = std::enable_if_t<std::is_class_v<Lambda> && std::is_convertible_v<Lambda, Pointer>>>
  constexpr Foreign(Lambda lambda) : function_(lambda) {}

  explicit operator bool() const { return function_ != nullptr; }

  Result operator()(Arguments... arguments) const {
    Failure failure;    // NOLINT(misc-const-correctness): the guard writes it
    Returned result{};  // NOLINT(misc-const-correctness)
    guard_(failure, result, function_, arguments...);
    failure.raise();
    return static_cast<Result>(result);
  }

 private:
  using Returned = std::conditional_t<std::is_void_v<Result>, bool, Result>;

  static void guard(Failure& failure, [[maybe_unused]] Returned& result, Pointer function, Arguments... arguments) {
    if constexpr (std::is_void_v<Result>) {
      failure.capture([&] { function(arguments...); });
    } else {
      failure.capture([&] { result = function(arguments...); });
    }
  }

  Pointer function_;
  void (*guard_)(Failure&, Returned&, Pointer, Arguments...) = guard;
};

}  // namespace imbrex
