#include "ops/custom.h"
#include "ops/launch.h"

namespace imbrex::ops {
namespace {

// Reads the sequences from Attention::places, which must number `rows` packed rows.
std::vector<tile::PackedSequence> packed_sequences(const Check& check, const Tensor& places, Index rows) {
  std::vector<tile::PackedSequence> sequences(places.sizes[0]);
  const auto* data = static_cast<const Index*>(places.data);
  Index row = 0;
  for (Index entry = 0; entry < places.sizes[0]; ++entry) {
    sequences[entry].first_row = row;
    tile::Span& tokens = sequences[entry].tokens;
    for (Index token = 0; token < places.sizes[1]; ++token) {
      const Index place = data[entry * places.strides[0] + token * places.strides[1]];
      if (place == -1) continue;
      if (tokens.count == 0) tokens.first = token;
      if (place != row++) check.fail("places must number the real tokens in order, from 0");
      if (token != tokens.first + tokens.count++) check.fail("places must have no padding between two real tokens");
    }
  }
  if (row != rows)
    check.fail("places must have a real token for each of " + std::to_string(rows) + " rows, but has " +
               std::to_string(row));
  return sequences;
}

// The checked problem. Grouped queries become broadcasting: the heads are split into two axes, along
// the second of which keys and values have size one.
class Heads {
 public:
  Heads(const Context& context, const Check& check, const Attention& problem)
      : problem_(problem), has_cpu_kernels_(target_of(context).traits.has_cpu_kernels) {
    const auto& [query, key, value] = std::tie(problem.query, problem.key, problem.value);
    const int rank = problem.grouped ? 3 : 2;
    check.least_rank("query", query, rank);
    check.least_rank("key", key, rank);
    check.least_rank("value", value, rank);
    check.shape("key", key, key.sizes.without_last(1) + query.sizes.last(1));
    check.shape("value", value, value.sizes.without_last(2) + Dims{key.sizes[-2], value.sizes[-1]});
    if (problem.grouped && query.sizes[-3] != key.sizes[-3] && query.elements() > 0) {
      if (key.sizes[-3] == 0 || query.sizes[-3] % key.sizes[-3] != 0) {
        check.fail("key must have a number of heads that divides the query's " + std::to_string(query.sizes[-3]) +
                   ", but has " + std::to_string(key.sizes[-3]));
      }
      group_ = query.sizes[-3] / key.sizes[-3];
    }
    batch_ = query.sizes.without_last(2);
    join_batch(check, "key", key);
    join_batch(check, "value", value);
    scores_ = each(queries(), key.sizes[-2]);
    if (problem.places) unpack_scores(check, *problem.places);
    if (problem.mask) {
      const DType type = problem.mask->dtype == boolean ? boolean : float32;
      check.broadcasts("attn_mask", *problem.mask, scores_, type);
    }
    body_ = {problem.scale, problem.causal, problem.dropout.probability, scores_[-2] * scores_[-1]};
    seed_ = check.seed("dropout_p", problem.dropout);
    if (problem.dropout.skipped_rows) check.fail("its dropout takes no skipped_rows");
  }

  Index queries() const { return problem_.query.sizes[-2]; }
  Dims each(Index rows, Index columns) const { return batch_ + Dims{rows, columns}; }
  Dims out_sizes() const { return each(queries(), problem_.value.sizes[-1]); }

  Tensor in_groups(const Tensor& tensor) const {
    if (group_ == 1 || tensor.rank() < 3) return tensor;
    return tensor.split(tensor.rank() - 3, tensor.sizes[-3] == batch_[-1] ? group_ : 1);
  }

  // A CPU converts the rows of tokens as it reads and writes them.
  Tensor input(Staging& staging, const Tensor& rows) const {
    return has_cpu_kernels_ ? rows : staging.for_schedule(rows);
  }
  Tensor output(Staging& staging, const Tensor& rows) const {
    return has_cpu_kernels_ ? rows : staging.from_schedule(rows);
  }

  tile::View view(const Tensor& tensor) const { return view_of(in_groups(tensor)); }

  tile::AttentionWork work(Staging& staging, const Tensor& out, const Tensor& statistics) const {
    tile::AttentionWork work;
    work.scores = shape_of(in_groups(positions(scores_)).sizes);
    work.head_size = problem_.query.sizes[-1];
    work.value_size = problem_.value.sizes[-1];
    work.query = view(input(staging, problem_.query));
    work.key = view(input(staging, problem_.key));
    work.value = view(input(staging, problem_.value));
    work.out = view(out);
    work.statistics = view(statistics);
    work.seed = seed_;
    work.heads = batch_.rank() > 0 ? batch_[-1] : 1;
    if (problem_.places) work.sequences = sequences_.data();
    if (problem_.mask) {
      work.mask = view(staging.for_schedule(*problem_.mask));
      work.mask_kind = problem_.mask->dtype == boolean ? tile::MaskKind::boolean : tile::MaskKind::additive;
    }
    return work;
  }

  // Where each head writes its gradient of an input. If heads share the input, their gradients are summed.
  Tensor gradient(Staging& staging, const Tensor& gradient, const Dims& sizes) const {
    const Tensor shared = in_groups(gradient);
    const Dims apart = in_groups(positions(sizes)).sizes;
    return shared.elements() == apart.product() && has_dense_rows(shared) ? output(staging, shared)
                                                                          : staging.stand_in(shared, apart);
  }

  Tensor rows_gradient(Staging& staging, const Tensor& of_rows) const {
    return gradient(staging, of_rows, batch_ + of_rows.sizes.last(2));
  }

  Tensor mask_gradient(Staging& staging, const Tensor& of_mask) const {
    return staging.from_schedule(gradient(staging, of_mask, scores_));
  }

  template <class Work>
  void launch(const Context& context, const Work& work) const {
    const auto& [kernel, name, modifier] = problem_.modifier;
    if (kernel == nullptr) return target_of(context).launch(context, body_, work);
    const Check check(name);
    if (kernel->schedule != tile::Schedule::attention) check.fail("it is no score modifier");
    check_target(context, check, *kernel);
    if constexpr (std::is_same_v<Work, tile::AttentionWork>) {
      kernel->attention(context, modifier, body_, work);
    } else {
      kernel->attention_backward(context, modifier, body_, work);
    }
  }

 private:
  // Gives the scores the padded shape.
  void unpack_scores(const Check& check, const Tensor& places) {
    if (!has_cpu_kernels_) check.fail("places need a CPU's own target");
    if (problem_.modifier.kernel != nullptr) check.fail("a score modifier takes no places");
    check.type("places", places, int64);
    if (places.rank() != 2) check.fail("places must be [batch, length], but has shape " + describe(places.sizes));
    if (batch_.rank() != 2 || batch_[0] != 1 || problem_.key.sizes[-2] != queries())
      check.fail("beside places, query and key must be [1, heads, rows, size], but have shapes " +
                 describe(problem_.query.sizes) + " and " + describe(problem_.key.sizes));
    sequences_ = packed_sequences(check, places, queries());
    scores_ = {places.sizes[0], batch_[1], places.sizes[1], places.sizes[1]};
  }

  void join_batch(const Check& check, const char* name, const Tensor& tensor) {
    Dims own = tensor.sizes.without_last(2);
    if (group_ > 1 && own[-1] * group_ == batch_[-1]) own[-1] = batch_[-1];
    const auto both = broadcast(batch_, own);
    if (!both) {
      check.fail(name + (" must have leading sizes that broadcast with " + describe(batch_)) + ", but has shape " +
                 describe(tensor.sizes));
    }
    batch_ = *both;
  }

  const Attention& problem_;
  bool has_cpu_kernels_;
  kernels::Attention<float> body_{};
  Dims batch_, scores_;
  std::vector<tile::PackedSequence> sequences_;
  Index group_ = 1;
  const std::uint64_t* seed_ = nullptr;
};

}  // namespace

void attention(const Context& context, const Attention& problem, const Tensor& out, const Tensor& statistics) {
  const Check check("scaled_dot_product_attention");
  const Heads heads(context, check, problem);
  check.shape("out", out, heads.out_sizes());
  check.shape("statistics", statistics, heads.each(2, heads.queries()));
  if (statistics.elements() == 0) return;

  Staging staging(context);
  const Tensor dense =
      has_dense_rows(statistics) ? staging.out_in_float(statistics) : staging.stand_in(statistics, statistics.sizes);
  heads.launch(context, heads.work(staging, heads.output(staging, out), dense));
  staging.finish();
}

void attention_backward(const Context& context, const Attention& problem, const Tensor& out, const Tensor& statistics,
                        const Tensor& dout, const AttentionGradients& gradients) {
  const Check check("scaled_dot_product_attention backward");
  const Heads heads(context, check, problem);
  check.shape("out", out, heads.out_sizes());
  check.shape("dout", dout, out.sizes);
  check.shape("statistics", statistics, heads.each(2, heads.queries()));
  check.shape("dquery", gradients.query, problem.query.sizes);
  check.shape("dkey", gradients.key, problem.key.sizes);
  check.shape("dvalue", gradients.value, problem.value.sizes);
  if (gradients.mask && (!problem.mask || problem.mask->dtype == boolean))
    check.fail("dmask needs an additive attn_mask");
  if (gradients.mask && problem.modifier.kernel != nullptr)
    check.fail("attn_mask can have no gradient beside a score modifier");
  if (gradients.mask) check.shape("dmask", gradients.mask, problem.mask->sizes);

  Staging staging(context);
  tile::AttentionBackwardWork work{heads.work(staging, heads.input(staging, out), staging.in_float(statistics)),
                                   heads.view(heads.input(staging, dout)),
                                   {},
                                   {},
                                   {},
                                   {}};
  const Tensor dkey = heads.rows_gradient(staging, gradients.key);
  const Tensor dvalue = heads.rows_gradient(staging, gradients.value);
  work.dquery = view_of(heads.rows_gradient(staging, gradients.query));
  work.dkey = view_of(dkey);
  work.dvalue = view_of(dvalue);
  if (gradients.mask) {
    const Tensor dmask = heads.mask_gradient(staging, *gradients.mask);
    fill(context, dmask, 0);
    work.dmask = view_of(dmask);
  }
  if (statistics.elements() > 0) {
    heads.launch(context, work);
  } else {
    fill(context, dkey, 0);
    fill(context, dvalue, 0);
  }
  staging.finish();
}

}  // namespace imbrex::ops
