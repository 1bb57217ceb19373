// The `rows` schedule on a compute core. Tiles of whole rows stream through LDM, and longer rows through windows.
#pragma once

#include "imbrex/tile/sunway/row_walk.h"

namespace imbrex::tile::sunway {

template <class T>
struct TableLines {
  RowWalk walk;
  const View* view;
  Window* window;

  auto operator[](Index row) const {
    T* data = static_cast<T*>(view->data) + row * view->column_stride();
    if constexpr (std::is_same_v<T, Index>) {
      return make_row(walk, IndexLine{data});
    } else {
      return make_row(walk, Line{data, window});
    }
  }
};

class RowsSchedule {
 public:
  RowsSchedule(const Job& job, const Roles& roles)
      : job_(job),
        plan_(job.plan_as<RowsPlan>()),
        work_(plan_.work),
        roles_(roles),
        streamer_(work_.shape, job.double_buffers) {}

  template <class Body>
  void run() {
    const Share share = share_of_core(plan_.tasks(), job_.groups);
    if (share.count == 0) return;
    make_room();
    const auto locate = [&](Index step) {
      return place_of(share[step / plan_.tiles_per_run], step % plan_.tiles_per_run);
    };
    streamer_.run(share.count * plan_.tiles_per_run, locate,
                  [&](Index step, const TilePlace& place, const Matrix<float>* tiles) {
                    using Operands = typename Body::Operands;
                    place_ = place;
                    tiles_ = tiles;
                    if (step % plan_.tiles_per_run == 0) start_sums(share[step / plan_.tiles_per_run]);
                    for (row_ = 0; row_ < place.rows.count; ++row_)
                      call(job_.body_as<Body>(), Operands{}, std::make_index_sequence<Operands::size>{});
                    if ((step + 1) % plan_.tiles_per_run == 0) finish_sums();
                  });
    for (Window& window : windows_) window.finish();
  }

 private:
  Index columns() const { return work_.shape.columns(); }

  void make_room() {
    for (int i = 0; i < roles_.count; ++i) {
      const Role role = roles_.of[i];
      const View& view = work_.operands[i];
      const Index words = roles_.is_index[i] ? 2 : 1;
      if (role == Role::per_row || role == Role::per_row_out) {
        streamer_.add(arena_, i, view, role, plan_.tile_rows * words, words);
      } else if (view.data == nullptr || roles_.is_index[i]) {
        continue;
      } else if (role == Role::table || !plan_.is_resident) {
        windows_[i].open(arena_, columns(), job_.double_buffers);
      } else if (role == Role::column_sum) {
        sums_[i] = arena_.take(columns());
      } else {
        streamer_.add(arena_, i, view, role, (role == Role::per_column ? 1 : plan_.tile_rows) * columns());
      }
    }
  }

  TilePlace place_of(Index run, Index tile) const {
    const Index first = (run % plan_.runs_per_matrix * plan_.tiles_per_run + tile) * plan_.tile_rows;
    return {
        run / plan_.runs_per_matrix, {first, std::min(plan_.tile_rows, work_.shape.rows() - first)}, {0, columns()}};
  }

  float* partial_sums(int operand) const {
    return static_cast<float*>(work_.operands[operand].data) + run_ * round_up(columns(), line_floats);
  }

  Line line(int operand) {
    const View& view = work_.operands[operand];
    if (roles_.of[operand] == Role::column_sum)
      return plan_.is_resident ? Line{sums_[operand], nullptr} : Line{partial_sums(operand), windows_ + operand};
    if (plan_.is_resident) return {tiles_[operand].at(row_, 0), nullptr};
    return {view.matrix<float>(work_.shape, place_.entry).at(place_.rows.first + row_, 0), windows_ + operand};
  }

  void start_sums(Index run) {
    run_ = run;
    for (int i = 0; i < roles_.count; ++i) {
      if (roles_.of[i] == Role::column_sum) tile::store(make_row(RowWalk{columns()}, line(i)) = 0.F);
    }
  }

  void finish_sums() {
    Transfers transfers;
    for (int i = 0; i < roles_.count; ++i) {
      if (sums_[i] != nullptr) transfers.put({partial_sums(i), 0, 1}, sums_[i], columns(), 1, columns());
    }
    transfers.wait();
  }

  template <class Body, class... Tags, std::size_t... I>
  void call(const Body& body, List<Tags...> /*operands*/, std::index_sequence<I...> /*numbers*/) {
    body(argument<Tags>(I)...);
  }

  template <class Tag>
  decltype(auto) argument(int operand) {
    using T = typename Tag::Element;
    [[maybe_unused]] const RowWalk walk{columns()};
    if constexpr (Tag::role == Role::table) {
      return TableLines<T>{walk, work_.operands + operand, windows_ + operand};
    } else if constexpr (Tag::role == Role::per_row) {
      return read(reinterpret_cast<const T*>(tiles_[operand].at(row_, 0)));
    } else if constexpr (Tag::role == Role::per_row_out) {
      note_access(tiles_[operand].at(row_, 0), sizeof(T));
      return *reinterpret_cast<T*>(tiles_[operand].at(row_, 0));
    } else if constexpr (Tag::role == Role::position) {
      return make_row(walk, row_pointer<Tag>(work_, place_, tiles_, operand, row_));
    } else if constexpr (Tag::role == Role::out) {
      return make_row(walk, OutputLine{line(operand)});
    } else {
      return make_row(walk, line(operand));
    }
  }

  const Job& job_;
  const RowsPlan& plan_;
  const Work& work_;
  Roles roles_;
  Arena arena_;
  Streamer streamer_;
  Window windows_[max_operands];
  float* sums_[max_operands] = {};
  // Where it is.
  Index run_ = 0, row_ = 0;
  TilePlace place_{};
  const Matrix<float>* tiles_ = nullptr;
};

// A core takes a line of columns through all the terms.
inline void add_partial_sums(const Job& job) {
  constexpr Index tile_terms = 64;
  const auto& plan = job.plan_as<PartialSumsPlan>();
  const Share share = share_of_core(plan.tasks(), job.groups);
  if (share.count == 0) return;
  const Index across = ceil_div(plan.shape.columns(), line_floats), stride = across * line_floats;
  Arena arena;
  float *tile = arena.take(tile_terms * line_floats), *totals = arena.take(line_floats);
  Transfers transfers;
  for (Index number = 0; number < share.count; ++number) {
    const Index sum = share[number] / across, first = share[number] % across * line_floats;
    for (Index term = 0; term < plan.terms; term += tile_terms) {
      const Index terms = std::min(tile_terms, plan.terms - term);
      transfers.get(tile, line_floats, {plan.partials + (sum * plan.terms + term) * stride + first, stride, 1}, terms,
                    line_floats);
      transfers.wait();
      for (Index column = 0; column < line_floats; column += width) {
        Floats total = 0.F;
        for (Index i = 0; i < terms; ++i) total = total + load(tile + i * line_floats + column);
        store(totals + column, term == 0 ? total : total + load(totals + column));
      }
    }
    const Index count = std::min(line_floats, plan.shape.columns() - first);
    transfers.put(plan.totals.matrix<float>(plan.shape, sum).from(0, first), totals, count, 1, count);
    transfers.wait();
  }
}

}  // namespace imbrex::tile::sunway
