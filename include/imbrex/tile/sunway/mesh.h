// SUMMA's exchange. In round t, column t sends its piece of A along the rows, and row t its piece of B down the
// columns.
#pragma once

#include "imbrex/tile/sunway/ldm.h"

namespace imbrex::tile::sunway {

class Mesh {
 public:
  // Every core of the group must make it, with an arena in the same state.
  Mesh(Arena& arena, Pair<Index> floats, bool double_buffers)
      : floats_(floats), double_buffers_(double_buffers), replies_(reinterpret_cast<crts_rply_t*>(arena.take(width))) {
    for (Pair<float*>& buffers : received_) buffers = {arena.take(floats.first), arena.take(floats.second)};
    for (int i = 0; i <= sent; ++i) replies_[i] = 0;
  }

  // Calls use(round, the pieces of A and B) for each round.
  template <class Use>
  void exchange(Pair<float*> own, int rounds, Use use) {
    for (int round = 0; round < rounds; ++round) {
      if (round == 0 || !double_buffers_) send(own, round);
      awaited_[round % 2] += 2;
      CRTS_rma_wait_value(replies_ + round % 2, awaited_[round % 2]);
      if (double_buffers_ && round + 1 < rounds) send(own, round + 1);
      use(round, received_[round % 2]);
    }
    CRTS_rma_wait_value(replies_ + sent, awaited_[sent]);
  }

 private:
  static constexpr int sent = 2;  // the reply word after those of the two buffers

  void send(Pair<float*> own, int round) {
    constexpr int word = sizeof(float);
    const Pair<float*> to = received_[round % 2];
    CRTS_ssync_array();  // every core has finished with these buffers
    if (CRTS_cid == round) {
      CRTS_rma_row_ibcast(to.first, own.first, static_cast<int>(floats_.first) * word, replies_ + sent,
                          replies_ + round % 2);
      ++awaited_[sent];
    }
    if (CRTS_rid == round) {
      CRTS_rma_col_ibcast(to.second, own.second, static_cast<int>(floats_.second) * word, replies_ + sent,
                          replies_ + round % 2);
      ++awaited_[sent];
    }
  }

  Pair<Index> floats_;
  bool double_buffers_;
  crts_rply_t* replies_;  // never reset, since another core may be about to add to one
  int awaited_[sent + 1] = {};
  Pair<float*> received_[2] = {};
};

}  // namespace imbrex::tile::sunway
