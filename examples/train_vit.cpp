// Trains a small Vision Transformer with no Python, on any target. It learns which way the stripes of a noisy image
// run. A whole training step is one plan: the forward pass, the backward pass and AdamW. Pass --print to see it.
#include <algorithm>
#include <cmath>
#include <deque>
#include <iostream>
#include <random>

#include "imbrex/plan.h"
#include "imbrex/runtime.h"

namespace {

using imbrex::Dims;
using imbrex::float32;
using imbrex::Index;
using imbrex::Tensor;
using imbrex::plan::NamedArguments;
using imbrex::plan::Size;
using imbrex::plan::Sizes;
using imbrex::plan::View;

constexpr Index patch_side = 4, patches_across = 4, classes = 4, width = 32, head_size = 16, layers = 2;
constexpr Index patches = patches_across * patches_across, patch_pixels = patch_side * patch_side;

float noise() {
  static std::mt19937 generator{1};  // NOLINT(cert-msc32-c, cert-msc51-cpp): every run must be the same.
  static std::normal_distribution<float> normal;
  return normal(generator);
}

NamedArguments operator+(NamedArguments first, const NamedArguments& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

struct Variable {
  View value, gradient;
};

// Builds the plan of a training step, and owns the tensors that last from one step to the next. Each layer adds its
// forward step to the plan at once, and keeps its backward step for `minimize`.
class Trainer {
 public:
  Variable images() const { return images_; }

  Variable linear(const Variable& x, Index inputs, Index outputs) {
    const Variable weight = parameter({outputs, inputs}, 0, 1 / std::sqrt(static_cast<float>(inputs)));
    const Variable bias = parameter({outputs}, 0, 0);
    Sizes sizes = x.value.sizes;
    sizes.back() = outputs;
    Variable y = variable(sizes);
    const NamedArguments layer{{"input", x.value}, {"weight", weight.value}};
    plan_.step("linear", layer + NamedArguments{{"bias", bias.value}, {"out", y.value}});
    backward("linear_backward", layer,
             {{"dout", y.gradient}, {"dinput", x.gradient}, {"dweight", weight.gradient}, {"dbias", bias.gradient}});
    return y;
  }

  Variable layer_norm(const Variable& x) {
    const Variable gain = parameter({width}, 1, 0), bias = parameter({width}, 0, 0);
    Variable y = variable(x.value.sizes);
    const Sizes rows(x.value.sizes.begin(), x.value.sizes.end() - 1);
    const NamedArguments norm{{"input", x.value},       {"shape", Sizes{width}}, {"weight", gain.value},
                              {"epsilon", 1e-5},        {"centred", true},       {"mean", temporary(rows)},
                              {"rstd", temporary(rows)}};
    plan_.step("norm", norm + NamedArguments{{"bias", bias.value}, {"out", y.value}});
    backward("norm_backward", norm,
             {{"p", 0.0},
              {"dout", y.gradient},
              {"dinput", x.gradient},
              {"dweight", gain.gradient},
              {"dbias", bias.gradient}});
    return y;
  }

  Variable gelu(const Variable& x) {
    Variable y = variable(x.value.sizes);
    const NamedArguments activated{{"function", "gelu"}, {"input", x.value}};
    plan_.step("activate", activated + NamedArguments{{"out", y.value}});
    backward("activate_backward", activated, {{"dout", y.gradient}, {"dinput", x.gradient}});
    return y;
  }

  // `x` holds the queries, keys and values side by side.
  Variable attention(const Variable& x) {
    const auto heads = [](const View& all, Index part) {
      return all.narrowed(2, part * width, width).split(2, head_size).moved(2, 1);
    };
    Variable y = variable({batch_, patches, width});
    const NamedArguments problem{{"query", heads(x.value, 0)},
                                 {"key", heads(x.value, 1)},
                                 {"value", heads(x.value, 2)},
                                 {"scale", 1 / std::sqrt(double{head_size})},
                                 {"causal", false},
                                 {"grouped", false},
                                 {"p", 0.0},
                                 {"out", heads(y.value, 0)},
                                 {"statistics", temporary({batch_, width / head_size, 2, patches})}};
    plan_.step("attention", problem);
    backward("attention_backward", problem,
             {{"dout", heads(y.gradient, 0)},
              {"dquery", heads(x.gradient, 0)},
              {"dkey", heads(x.gradient, 1)},
              {"dvalue", heads(x.gradient, 2)}});
    return y;
  }

  // The result has the gradient of `x`, so the two share a view.
  Variable add_positions(const Variable& x) {
    const Variable positions = parameter({patches, width}, 0, 0.02F);
    Variable y{temporary(x.value.sizes), x.gradient};
    plan_.step("add", {{"input", x.value}, {"other", positions.value}, {"alpha", 1.0}, {"out", y.value}});
    backward("sum", {{"input", y.gradient}, {"out", positions.gradient}});
    return y;
  }

  // Returns x + branch(x).
  template <class Branch>
  Variable residual(const Variable& x, Branch branch) {
    Variable y = variable(x.value.sizes);
    const Variable fork{x.value, temporary(x.value.sizes)};
    backward("add", {{"input", y.gradient}, {"other", fork.gradient}, {"alpha", 1.0}, {"out", x.gradient}});
    const Variable other = branch(fork);
    plan_.step("add", {{"input", x.value}, {"other", other.value}, {"alpha", 1.0}, {"out", y.value}});
    backward("copy", {{"input", y.gradient}, {"out", other.gradient}});
    return y;
  }

  Variable sum_of_patches(const Variable& x) {
    Variable y = variable({batch_, width});
    plan_.step("sum", {{"input", x.value}, {"out", y.value.unsqueezed(1)}});
    backward("copy", {{"input", y.gradient.unsqueezed(1)}, {"out", x.gradient}});
    return y;
  }

  // Ends the plan with the cross-entropy, which is its one output, the backward pass and the update.
  void minimize(const Variable& logits) {
    const NamedArguments problem{{"input", logits.value}, {"target", labels_},
                                 {"ignore_index", -100},  {"label_smoothing", 0.0},
                                 {"reduction", "mean"},   {"statistics", temporary({batch_, 3})}};
    plan_.step("cross_entropy", problem + NamedArguments{{"loss", plan_.output(float32, {})}});
    backward("cross_entropy_backward", problem, {{"dloss", state({}, {1})}, {"dinput", logits.gradient}});
    for (const auto& step : backward_steps_) plan_.step(step.first, step.second);
    const std::vector<View> none;
    plan_.step("adamw", {{"parameters", parameters_},
                         {"gradients", gradients_},
                         {"exp_avgs", exp_avgs_},
                         {"exp_avg_sqs", exp_avg_sqs_},
                         {"max_exp_avg_sqs", none},
                         {"steps", step_counts_},
                         {"compensations", none},
                         {"rate", 5e-3},
                         {"beta1", 0.9},
                         {"beta2", 0.999},
                         {"epsilon", 1e-8},
                         {"weight_decay", 1e-2},
                         {"maximize", false}});
  }

  // Takes one step on a batch of any size, and returns its loss.
  float train(const imbrex::Context& context, const Tensor& images, const Tensor& labels) {
    imbrex::plan::Inputs inputs{images, labels};
    inputs.insert(inputs.end(), states_.begin(), states_.end());
    imbrex::plan::WorkspaceHost host(context);
    return *static_cast<float*>(plan_.run(context, inputs, host)[0].data);
  }

  const imbrex::plan::Plan& plan() const { return plan_; }

 private:
  View temporary(const Sizes& sizes) { return plan_.temporary(float32, sizes); }
  Variable variable(const Sizes& sizes) { return {temporary(sizes), temporary(sizes)}; }

  // Adds an input that `train` supplies by itself. It starts with these values, or with zeros.
  View state(const Dims& sizes, std::vector<float> values = {}) {
    values.resize(sizes.product());
    states_.push_back(Tensor::dense(memory_.emplace_back(std::move(values)).data(), sizes));
    return plan_.input_tensor(float32, Sizes(sizes.begin(), sizes.end()));
  }

  Variable parameter(const Dims& sizes, float mean, float deviation) {
    std::vector<float> values(sizes.product());
    std::generate(values.begin(), values.end(), [&] { return mean + deviation * noise(); });
    parameters_.push_back(state(sizes, std::move(values)));
    gradients_.push_back(temporary(parameters_.back().sizes));
    exp_avgs_.push_back(state(sizes));
    exp_avg_sqs_.push_back(state(sizes));
    step_counts_.push_back(state({}));
    return {parameters_.back(), gradients_.back()};
  }

  void backward(const char* name, const NamedArguments& arguments, const NamedArguments& more = {}) {
    backward_steps_.emplace_front(name, arguments + more);
  }

  imbrex::plan::Plan plan_;
  Size batch_ = plan_.variable("batch");
  Variable images_{plan_.input_tensor(float32, {batch_, patches, patch_pixels}),
                   temporary({batch_, patches, patch_pixels})};
  View labels_ = plan_.input_tensor(imbrex::int64, {batch_});
  std::deque<std::pair<const char*, NamedArguments>> backward_steps_;
  std::vector<View> parameters_, gradients_, exp_avgs_, exp_avg_sqs_, step_counts_;
  std::deque<std::vector<float>> memory_;
  std::vector<Tensor> states_;
};

Variable vision_transformer(Trainer& net, const Variable& images) {
  Variable x = net.add_positions(net.linear(images, patch_pixels, width));
  for (Index layer = 0; layer < layers; ++layer) {
    x = net.residual(x, [&](const Variable& in) {
      return net.linear(net.attention(net.linear(net.layer_norm(in), width, 3 * width)), width, width);
    });
    x = net.residual(x, [&](const Variable& in) {
      return net.linear(net.gelu(net.linear(net.layer_norm(in), width, 2 * width)), 2 * width, width);
    });
  }
  return net.linear(net.layer_norm(net.sum_of_patches(x)), width, classes);
}

// Fills one image, patch by patch.
void draw_stripes(Index label, float* pixels) {
  constexpr float slopes[classes][2] = {{1, 0}, {0, 1}, {1, 1}, {1, -1}}, quarter_turn = 1.5708F;
  const float phase = 0.5F * noise();
  for (Index i = 0; i < patches * patch_pixels; ++i) {
    const Index patch = i / patch_pixels, x = patch % patches_across * patch_side + i % patch_side;
    const Index y = patch / patches_across * patch_side + i % patch_pixels / patch_side;
    const float along = slopes[label][0] * static_cast<float>(x) + slopes[label][1] * static_cast<float>(y);
    pixels[i] = std::sin(quarter_turn * along + phase) + 2 * noise();
  }
}

}  // namespace

int main(int argc, char** argv) try {
  constexpr Index steps = 20, batch = 16;
  Trainer trainer;
  trainer.minimize(vision_transformer(trainer, trainer.images()));
  if (argc > 1 && std::string(argv[1]) == "--print") std::cout << trainer.plan().text();

  imbrex::HostWorkspace workspace;
  const imbrex::Context context{&workspace, {}};
  std::vector<float> pixels(batch * patches * patch_pixels), losses;
  std::vector<Index> labels(batch);
  const Tensor images = Tensor::dense(pixels.data(), {batch, patches, patch_pixels});

  std::cout << "target " << imbrex::target_name() << '\n';
  for (Index step = 1; step <= steps; ++step) {
    for (Index i = 0; i < batch; ++i) {
      labels[i] = i % classes;
      draw_stripes(labels[i], static_cast<float*>(images.selected(0, i).data));
    }
    losses.push_back(trainer.train(context, images, Tensor::dense(labels.data(), {batch}, imbrex::int64)));
    if (step == 1 || step % 5 == 0) std::cout << "step " << step << ": loss " << losses.back() << '\n';
  }
  return losses.back() < losses.front() / 4 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
