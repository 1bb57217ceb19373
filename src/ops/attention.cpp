#include "ops/custom.h"
#include "ops/launch.h"

namespace imbrex::ops {
namespace {

// The checked problem. Grouped queries become broadcasting: the heads are split into two axes, along
// the second of which keys and values have size one.
class Heads {
 public:
  Heads(const Check& check, const Attention& problem) : problem_(problem) {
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
    if (problem.mask) {
      const DType type = problem.mask->dtype == boolean ? boolean : float32;
      check.broadcasts("attn_mask", *problem.mask, each(queries(), key.sizes[-2]), type);
    }
    body_ = {problem.scale, problem.causal, problem.dropout.probability, queries() * key.sizes[-2]};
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

  tile::View input(Staging& staging, const Tensor& tensor) const {
    return view_of(in_groups(staging.for_schedule(tensor)));
  }

  tile::AttentionWork work(Staging& staging, const Tensor& out, const Tensor& statistics) const {
    tile::AttentionWork work;
    work.scores = shape_of(in_groups(positions(each(queries(), problem_.key.sizes[-2]))).sizes);
    work.head_size = problem_.query.sizes[-1];
    work.value_size = problem_.value.sizes[-1];
    work.query = input(staging, problem_.query);
    work.key = input(staging, problem_.key);
    work.value = input(staging, problem_.value);
    work.out = view_of(in_groups(out));
    work.statistics = view_of(in_groups(statistics));
    work.seed = seed_;
    work.heads = batch_.rank() > 0 ? batch_[-1] : 1;
    if (problem_.mask) {
      work.mask = input(staging, *problem_.mask);
      work.mask_kind = problem_.mask->dtype == boolean ? tile::MaskKind::boolean : tile::MaskKind::additive;
    }
    return work;
  }

  // Where each head writes its gradient of an input. If heads share the input, their gradients are summed.
  Tensor gradient(Staging& staging, const Tensor& gradient, Index rows, Index columns) const {
    const Tensor shared = in_groups(gradient);
    const Dims apart = in_groups(positions(each(rows, columns))).sizes;
    return shared.elements() == apart.product() && has_dense_rows(shared) ? staging.from_schedule(shared)
                                                                          : staging.stand_in(shared, apart);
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
  kernels::Attention<float> body_{};
  Dims batch_;
  Index group_ = 1;
  const std::uint64_t* seed_ = nullptr;
};

}  // namespace

void attention(const Context& context, const Attention& problem, const Tensor& out, const Tensor& statistics) {
  const Check check("scaled_dot_product_attention");
  const Heads heads(check, problem);
  check.shape("out", out, heads.out_sizes());
  check.shape("statistics", statistics, heads.each(2, heads.queries()));
  if (statistics.elements() == 0) return;

  Staging staging(context);
  const Tensor dense =
      has_dense_rows(statistics) ? staging.out_in_float(statistics) : staging.stand_in(statistics, statistics.sizes);
  heads.launch(context, heads.work(staging, staging.from_schedule(out), dense));
  staging.finish();
}

void attention_backward(const Context& context, const Attention& problem, const Tensor& out, const Tensor& statistics,
                        const Tensor& dout, const AttentionGradients& gradients) {
  const Check check("scaled_dot_product_attention backward");
  const Heads heads(check, problem);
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
  tile::AttentionBackwardWork work{heads.work(staging, staging.for_schedule(out), staging.in_float(statistics)),
                                   heads.input(staging, dout),
                                   {},
                                   {},
                                   {},
                                   {}};
  const Index queries = work.scores.rows(), keys = work.scores.columns();
  const Tensor dkey = heads.gradient(staging, gradients.key, keys, work.head_size);
  const Tensor dvalue = heads.gradient(staging, gradients.value, keys, work.value_size);
  work.dquery = view_of(heads.gradient(staging, gradients.query, queries, work.head_size));
  work.dkey = view_of(dkey);
  work.dvalue = view_of(dvalue);
  if (gradients.mask) {
    const Tensor dmask = heads.gradient(staging, *gradients.mask, queries, keys);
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
