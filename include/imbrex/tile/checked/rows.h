// The `map` and `rows` schedules, a row at a time.
#pragma once

#include <tuple>
#include <utility>

#include "imbrex/tile/checked/row_walk.h"

namespace imbrex::tile::checked {

template <class Visit>
void for_each_row(Progress& progress, const Shape& shape, Visit visit) {
  for (progress.tile = 0; progress.tile < shape.batch() * shape.rows(); ++progress.tile)
    visit(progress.tile / shape.rows(), progress.tile % shape.rows());
}

template <class T>
struct TableLines {
  RowWalk walk;
  Memory* memory;

  Row<RowWalk, Line<T>> operator[](Index row) const {
    const Index length = std::is_same_v<T, float> ? walk.length : std::numeric_limits<Index>::max();
    return {walk, {memory, row * memory->view().column_stride(), 1, length}};
  }
};

// One body's operands, and the arguments that they make for a row.
template <class Operands>
class RowArguments;

template <class... Tags>
class RowArguments<List<Tags...>> {
 public:
  RowArguments(const Progress& progress, const Work& work) : shape_(work.shape) { (add<Tags>(progress, work), ...); }

  // A GEMM's `products` stand in for the first operand.
  template <class Body>
  void map(const Body& body, Index entry, Index row, const float* products = nullptr) {
    enter(entry, row);
    map(body, products, std::index_sequence_for<Tags...>{});
  }

  template <class Body>
  void call(const Body& body, Index entry, Index row) {
    enter(entry, row);
    call(body, std::index_sequence_for<Tags...>{});
  }

 private:
  template <class Tag>
  void add(const Progress& progress, const Work& work) {
    const std::size_t number = memories_.size();
    const auto starts = Tag::role == Role::out ? Memory::Starts::unwritten : Memory::Starts::written;
    const Index bytes = std::is_same_v<typename Tag::Element, Index> ? sizeof(Index) : 0;
    if (Tag::role == Role::scratch || Tag::role == Role::column_sum) {
      memories_.emplace_back(progress, operand_name(number) + " (scratch)", shape_.columns());
    } else {
      memories_.emplace_back(progress, operand_name(number), work.operands[number], starts, bytes);
    }
    totals_.push_back(Tag::role == Role::column_sum ? work.operands[number] : View{});
  }

  void enter(Index entry, Index row) {
    entry_ = entry;
    row_ = row;
  }

  Line<> line(std::size_t number) {
    Memory& memory = memories_[number];
    return {&memory, memory.offset(shape_, entry_, row_, 0), memory.view().column_stride(), shape_.columns()};
  }

  template <class Tag>
  auto pointer(std::size_t number) {
    if constexpr (Tag::role == Role::position) {
      return Counter{static_cast<std::uint32_t>(line(number).first), static_cast<std::uint32_t>(line(number).step)};
    } else {
      return line(number);
    }
  }

  template <class Body, std::size_t First, std::size_t... I, class Lead, class... Others>
  void map_products(const Body& body, const float* products, std::index_sequence<First, I...> /*numbers*/,
                    List<Lead, Others...> tags) {
    if constexpr (Lead::role == Role::in) {
      RowWalk{shape_.columns()}.each(
          [&](Cursor at) { map_elements(body, tags, at, products[at.column], pointer<Others>(I)...); });
    }
  }

  template <class Body, std::size_t... I>
  void map(const Body& body, const float* products, std::index_sequence<I...> numbers) {
    if (products != nullptr) return map_products(body, products, numbers, List<Tags...>{});
    RowWalk{shape_.columns()}.each([&](Cursor at) { map_elements(body, List<Tags...>{}, at, pointer<Tags>(I)...); });
  }

  template <class Body, std::size_t... I>
  void call(const Body& body, std::index_sequence<I...> /*numbers*/) {
    std::tuple<typename Tags::Element...> results;
    body(argument<Tags>(I, std::get<I>(results))...);
    (finish<Tags>(I, std::get<I>(results)), ...);
  }

  template <class Tag, class T>
  decltype(auto) argument(std::size_t number, T& result) {
    const RowWalk walk{shape_.columns()};
    Memory& memory = memories_[number];  // NOLINT(misc-const-correctness): only some roles change it
    if constexpr (Tag::role == Role::scratch || Tag::role == Role::column_sum) {
      const auto row = make_row(walk, Line<>{&memory, 0, 1, walk.length});
      memory.poison();
      if (Tag::role == Role::column_sum) store(row = 0.F);
      return Row<RowWalk, Line<>>(row);
    } else if constexpr (Tag::role == Role::table) {
      return TableLines<T>{walk, &memory};
    } else if constexpr (Tag::role == Role::per_row) {
      return memory.read<T>(line(number).first);
    } else if constexpr (Tag::role == Role::per_row_out) {
      return (result = std::numeric_limits<T>::quiet_NaN());
    } else if constexpr (Tag::role == Role::position) {
      return make_row(walk, pointer<Tag>(number));
    } else if constexpr (Tag::role == Role::out) {
      return make_row(walk, OutputLine{line(number)});
    } else {
      return make_row(walk, InputLine{line(number)});
    }
  }

  template <class Tag, class T>
  void finish(std::size_t number, T result) {
    if (Tag::role == Role::per_row_out && !memories_[number].is_absent())
      memories_[number].write(line(number).first, result);
    if (const View& totals = totals_[number]; totals.data != nullptr) {
      std::vector<double>& sums = sums_[number];
      if (row_ == 0 && (entry_ == 0 || totals.distinct_matrices(shape_) > 1)) sums.assign(shape_.columns(), 0);
      float* to = totals.matrix<float>(shape_, entry_).data;
      for (Index i = 0; i < shape_.columns(); ++i) to[i] = static_cast<float>(sums[i] += memories_[number].read(i));
    }
  }

  const Shape& shape_;
  std::vector<Memory> memories_;
  std::vector<View> totals_;  // of each ColumnSum
  std::vector<double> sums_[sizeof...(Tags)];
  Index entry_ = 0, row_ = 0;
};

template <class Body>
void map(const Body& body, const Work& work) {
  Progress progress{name_of<Body>()};
  RowArguments<typename Body::Operands> arguments(progress, work);
  for_each_row(progress, work.shape, [&](Index entry, Index row) { arguments.map(body, entry, row); });
}

template <class Body>
void rows(const Body& body, const Work& work) {
  Progress progress{name_of<Body>()};
  RowArguments<typename Body::Operands> arguments(progress, work);
  for_each_row(progress, work.shape, [&](Index entry, Index row) { arguments.call(body, entry, row); });
}

}  // namespace imbrex::tile::checked
