// Memory that checks each access, and says which kernel and which tile made a bad one.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "imbrex/tile/half.h"
#include "imbrex/tile/work.h"

namespace imbrex::tile::checked {

template <class Body>
std::string name_of() {
  const std::string_view signature = __PRETTY_FUNCTION__;
  const std::size_t first = signature.find("Body = ") + 7;
  return std::string(signature.substr(first, signature.find_first_of(";]", first) - first));
}

// Where a kernel has got to.
struct Progress {
  std::string kernel;
  Index tile = 0;
  Tiles tiles{};  // for `grid`; the other schedules' tiles are rows
  bool is_grid = false;

  std::string describe(Index number) const {
    if (!is_grid) return "row " + std::to_string(number);
    const Tiles at = tiles.at(number);
    return "tile (" + std::to_string(at.x) + ", " + std::to_string(at.y) + ", " + std::to_string(at.z) + ")";
  }

  [[noreturn]] void fail(const std::string& what) const {
    throw std::runtime_error("in the kernel " + kernel + ", " + describe(tile) + " " + what);
  }
};

// A tensor or a piece of scratch. It remembers who wrote each element.
class Memory {
 public:
  enum class Starts : std::uint8_t { written, unwritten };

  Memory(const Progress& progress, std::string name, const View& view, Starts starts = Starts::written,
         Index element_bytes = 0)
      : progress_(&progress), name_(std::move(name)), view_(view), starts_(starts) {
    count_ = view.bytes / (element_bytes > 0 ? element_bytes : view.format == Format::float32 ? 4 : 2);
  }

  // Scratch, which each tile gets anew.
  Memory(const Progress& progress, std::string name, Index floats)
      : progress_(&progress), name_(std::move(name)), starts_(Starts::unwritten), count_(floats), own_(floats) {}

  const View& view() const { return view_; }
  const std::string& name() const { return name_; }
  const Progress& progress() const { return *progress_; }
  bool is_absent() const { return own_.empty() && view_.data == nullptr; }

  void poison() {
    writers_.clear();
    for (float& x : own_) x = from_bits(0xffffffffU);
  }

  template <class T = float>
  T read(Index offset) const {
    admit("reads", offset);
    const Index writer = writers_.empty() ? nobody : writers_[offset];
    if (writer == nobody && starts_ == Starts::unwritten) fail("reads", offset, "which it has not written");
    if (writer != nobody && writer != progress_->tile)
      fail("reads", offset, "which " + progress_->describe(writer) + " writes");
    if (!own_.empty()) return static_cast<T>(own_[offset]);
    if (view_.format == Format::float32) return static_cast<const T*>(view_.data)[offset];
    const std::uint16_t bits = static_cast<const std::uint16_t*>(view_.data)[offset];
    return static_cast<T>(view_.format == Format::bfloat16 ? float(BFloat16{bits}) : float(Float16{bits}));
  }

  template <class T>
  void write(Index offset, T x) {
    admit("writes", offset);
    writers_.resize(count_, nobody);
    if (Index& writer = writers_[offset]; writer == nobody || writer == progress_->tile) {
      writer = progress_->tile;
    } else {
      fail("writes", offset, "which " + progress_->describe(writer) + " also writes");
    }
    const auto value = static_cast<float>(x);
    if (!own_.empty()) {
      own_[offset] = value;
    } else if (view_.format == Format::float32) {
      static_cast<T*>(view_.data)[offset] = x;
    } else {
      const std::uint32_t bits = view_.format == Format::bfloat16 ? BFloat16::narrow(value) : Float16::narrow(value);
      static_cast<std::uint16_t*>(view_.data)[offset] = static_cast<std::uint16_t>(bits);
    }
  }

  Index offset(const Shape& shape, Index entry, Index row, Index column) const {
    return view_.offset(shape, entry) + row * view_.row_stride() + column * view_.column_stride();
  }

 private:
  static constexpr Index nobody = -1;

  void admit(const char* verb, Index offset) const {
    if (offset < 0 || offset >= count_) fail(verb, offset, "which has only " + std::to_string(count_));
  }

  [[noreturn]] void fail(const std::string& verb, Index offset, const std::string& why) const {
    progress_->fail(verb + " element " + std::to_string(offset) + " of " + name_ + ", " + why);
  }

  const Progress* progress_;
  std::string name_;
  View view_;
  Starts starts_;
  Index count_ = 0;
  std::vector<float> own_;
  std::vector<Index> writers_;
};

inline std::string operand_name(std::size_t number) { return "operand " + std::to_string(number); }

}  // namespace imbrex::tile::checked
