// A tensor as operators see it: someone else's memory, with a type, sizes and strides.
#pragma once

#include <initializer_list>

#include "imbrex/tile/errors.h"
#include "imbrex/tile/view.h"

namespace imbrex {

using tile::max_rank;

// Sizes or strides. Negative axes count from the end.
class Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<Index> values) : Dims(values.begin(), values.end()) {}

  Dims(const Index* first, const Index* last) {
    for (; first != last; ++first) insert(rank_, *first);
  }

  int rank() const { return rank_; }
  const Index* begin() const { return values_; }
  const Index* end() const { return values_ + rank_; }
  Index operator[](int axis) const { return values_[place(axis)]; }
  Index& operator[](int axis) { return values_[place(axis)]; }

  Index product() const {
    Index total = 1;
    for (const Index value : *this) total *= value;
    return total;
  }

  Dims without_last(int count) const { return {begin(), end() - count}; }
  Dims last(int count) const { return {end() - count, end()}; }

  void insert(int axis, Index value) {
    if (rank_ == max_rank) throw ArgumentError("imbrex takes tensors of at most 8 dimensions");
    for (int i = rank_++; i > axis; --i) values_[i] = values_[i - 1];
    values_[axis] = value;
  }

  Index remove(int axis) {
    const Index value = values_[axis];
    for (--rank_; axis < rank_; ++axis) values_[axis] = values_[axis + 1];
    return value;
  }

  friend Dims operator+(Dims front, const Dims& back) {
    for (const Index value : back) front.insert(front.rank_, value);
    return front;
  }

  friend bool operator==(const Dims& a, const Dims& b) {
    for (int axis = 0; a.rank_ == b.rank_ && axis < a.rank_; ++axis) {
      if (a[axis] != b[axis]) return false;
    }
    return a.rank_ == b.rank_;
  }

 private:
  int place(int axis) const {
    if (axis < -rank_ || axis >= rank_) throw ArgumentError("a tensor has too few dimensions");
    return axis < 0 ? axis + rank_ : axis;
  }

  int rank_ = 0;
  Index values_[max_rank] = {};
};

struct DType {
  enum class Kind : std::uint8_t {
    signed_integer = 0,
    unsigned_integer = 1,
    floating = 2,
    bfloat = 4,
    complex = 5,
    boolean = 6
  };

  Kind kind;  // The kinds are numbered as in DLPack.
  std::uint8_t bits;

  friend bool operator==(DType a, DType b) { return a.kind == b.kind && a.bits == b.bits; }
};

constexpr DType float32{DType::Kind::floating, 32};
constexpr DType bfloat16{DType::Kind::bfloat, 16};
constexpr DType float16{DType::Kind::floating, 16};
constexpr DType int64{DType::Kind::signed_integer, 64};
constexpr DType uint8{DType::Kind::unsigned_integer, 8};
constexpr DType boolean{DType::Kind::boolean, 8};

// Its members return other views of the same memory.
struct Tensor {
  void* data = nullptr;
  DType dtype = float32;
  Dims sizes, strides;  // Strides are in elements, and are not negative.

  static Tensor dense(void* data, const Dims& sizes, DType dtype = float32) {
    Dims strides = sizes;
    Index stride = 1;
    for (int axis = sizes.rank() - 1; axis >= 0; stride *= sizes[axis--]) strides[axis] = stride;
    return {data, dtype, sizes, strides};
  }

  bool is_half() const { return dtype == bfloat16 || dtype == float16; }
  int rank() const { return sizes.rank(); }
  Index elements() const { return sizes.product(); }

  Tensor moved(int from, int to) const {
    Tensor view = *this;
    view.sizes.insert(to, view.sizes.remove(from));
    view.strides.insert(to, view.strides.remove(from));
    return view;
  }

  Tensor transposed() const { return moved(rank() - 1, rank() - 2); }

  Tensor narrowed(int axis, Index first, Index count) const {
    Tensor view = *this;
    if (data != nullptr) view.data = static_cast<char*>(data) + first * strides[axis] * (dtype.bits / 8);
    view.sizes[axis] = count;
    return view;
  }

  Tensor selected(int axis, Index index) const {
    Tensor view = narrowed(axis, index, 1);
    view.sizes.remove(axis);
    view.strides.remove(axis);
    return view;
  }

  // One axis as two, of which the second has `inner` elements.
  Tensor split(int axis, Index inner) const {
    Tensor view = *this;
    view.sizes[axis] = inner;
    view.sizes.insert(axis, sizes[axis] / inner);
    view.strides.insert(axis, strides[axis] * inner);
    return view;
  }

  Tensor unsqueezed(int axis) const {
    Tensor view = *this;
    view.sizes.insert(axis, 1);
    view.strides.insert(axis, 0);
    return view;
  }
};

}  // namespace imbrex
