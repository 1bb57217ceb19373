// Trains a small Vision Transformer with no Python, on any target. It learns which way the stripes of a noisy image
// run.
#include <algorithm>
#include <cmath>
#include <deque>
#include <functional>
#include <iostream>
#include <random>

#include "imbrex/ops.h"
#include "imbrex/runtime.h"

namespace {

using imbrex::Dims;
using imbrex::Index;
using imbrex::Tensor;
namespace ops = imbrex::ops;

constexpr Index batch = 16, patch_side = 4, patches_across = 4, classes = 4, size = 32, head_size = 16, layers = 2;
constexpr Index patches = patches_across * patches_across, patch_pixels = patch_side * patch_side;

struct Variable {
  Tensor value, gradient;
};

// Records a network once. Each layer adds its step to the forward pass, and the opposite one to the backward pass.
class Network {
 public:
  Variable variable(const Dims& sizes) { return {zeros(sizes), zeros(sizes)}; }

  Variable parameter(const Dims& sizes, float mean, float deviation) {
    const Variable made = variable(sizes);
    std::generate_n(static_cast<float*>(made.value.data), sizes.product(), [&] { return mean + deviation * noise(); });
    parameters_.push_back({made, {zeros(sizes), zeros(sizes)}});
    return made;
  }

  Variable linear(const Variable& x, Index outputs) {
    const Index inputs = x.value.sizes[-1];
    const Variable weight = parameter({outputs, inputs}, 0, 1 / std::sqrt(static_cast<float>(inputs)));
    const Variable bias = parameter({outputs}, 0, 0), y = variable(x.value.sizes.without_last(1) + Dims{outputs});
    record([=] { ops::linear(context_, x.value, weight.value, bias.value, y.value); },
           [=] {
             ops::linear_backward(context_, y.gradient, x.value, weight.value,
                                  {x.gradient, weight.gradient, bias.gradient});
           });
    return y;
  }

  Variable layer_norm(const Variable& x) {
    const Variable gain = parameter({size}, 1, 0), bias = parameter({size}, 0, 0), y = variable(x.value.sizes);
    const Dims rows = x.value.sizes.without_last(1);
    const ops::Norm norm{x.value, {size}, gain.value, bias.value, 1e-5F, true, zeros(rows), zeros(rows)};
    record([=] { ops::norm(context_, norm, y.value); },
           [=] {
             ops::norm_backward(context_, norm, {}, y.gradient, {}, {x.gradient, {}, gain.gradient, bias.gradient});
           });
    return y;
  }

  Variable gelu(const Variable& x) {
    const Variable y = variable(x.value.sizes);
    const ops::Activated activated{ops::Activation::gelu, x.value};
    record([=] { ops::activate(context_, activated, y.value); },
           [=] { ops::activate_backward(context_, activated, y.gradient, x.gradient, {}); });
    return y;
  }

  // `x` holds the queries, keys and values side by side.
  Variable attention(const Variable& x) {
    const auto heads = [](const Tensor& all, Index part) {
      return all.narrowed(2, part * size, size).split(2, head_size).moved(2, 1);
    };
    const Variable y = variable({batch, patches, size});
    const ops::Attention problem{
        heads(x.value, 0), heads(x.value, 1), heads(x.value, 2), {}, 1 / std::sqrt(float{head_size})};
    const Tensor statistics = zeros({batch, size / head_size, 2, patches});
    const ops::AttentionGradients gradients{heads(x.gradient, 0), heads(x.gradient, 1), heads(x.gradient, 2), {}};
    record([=] { ops::attention(context_, problem, heads(y.value, 0), statistics); },
           [=] {
             ops::attention_backward(context_, problem, heads(y.value, 0), statistics, heads(y.gradient, 0), gradients);
           });
    return y;
  }

  // x + branch(x). The branch may also be a parameter that broadcasts.
  template <class Branch>
  Variable residual(const Variable& x, Branch branch) {
    const Variable y = variable(x.value.sizes), fork{x.value, zeros(x.value.sizes)};
    record([] {}, [=] { ops::add(context_, y.gradient, fork.gradient, 1, x.gradient); });
    const Variable other = branch(fork);
    record([=] { ops::add(context_, x.value, other.value, 1, y.value); },
           [=] { ops::sum(context_, y.gradient, other.gradient); });
    return y;
  }

  Variable sum_of_patches(const Variable& x) {
    const Variable y = variable({batch, size});
    record([=] { ops::sum(context_, x.value, y.value.unsqueezed(1)); },
           [=] { ops::copy(context_, y.gradient.unsqueezed(1), x.gradient); });
    return y;
  }

  Tensor cross_entropy(const Variable& logits, const Tensor& labels) {
    const Variable loss = variable({});
    *static_cast<float*>(loss.gradient.data) = 1;
    const ops::CrossEntropy problem{logits.value, labels, {}};
    const Tensor statistics = zeros({batch, 3});
    record([=] { ops::cross_entropy(context_, problem, loss.value, statistics); },
           [=] { ops::cross_entropy_backward(context_, problem, statistics, loss.gradient, logits.gradient); });
    return loss.value;
  }

  void train(int step) {
    for (const auto& forward : forward_) forward();
    for (const auto& backward : backward_) backward();
    for (Parameter& parameter : parameters_) {
      parameter.state.step = step;
      ops::adamw(context_, {5e-3}, parameter.variable.value, parameter.variable.gradient, parameter.state);
    }
  }

  float noise() { return normal_(generator_); }

 private:
  struct Parameter {
    Variable variable;
    ops::AdamWState state;
  };

  Tensor zeros(const Dims& sizes) { return Tensor::dense(memory_.emplace_back(sizes.product()).data(), sizes); }

  void record(std::function<void()> forward, std::function<void()> backward) {
    forward_.push_back(std::move(forward));
    backward_.push_front(std::move(backward));
  }

  imbrex::HostWorkspace workspace_;
  imbrex::Context context_{&workspace_, {}};
  std::deque<std::vector<float>> memory_;
  std::vector<Parameter> parameters_;
  std::deque<std::function<void()>> forward_, backward_;
  std::mt19937 generator_{1};  // NOLINT(cert-msc32-c, cert-msc51-cpp)
  std::normal_distribution<float> normal_;
};

Variable vision_transformer(Network& net, const Variable& images) {
  Variable x = net.residual(net.linear(images, size),
                            [&](const Variable& /*patches*/) { return net.parameter({patches, size}, 0, 0.02F); });
  for (Index layer = 0; layer < layers; ++layer) {
    x = net.residual(x, [&](const Variable& in) {
      return net.linear(net.attention(net.linear(net.layer_norm(in), 3 * size)), size);
    });
    x = net.residual(
        x, [&](const Variable& in) { return net.linear(net.gelu(net.linear(net.layer_norm(in), 2 * size)), size); });
  }
  return net.linear(net.layer_norm(net.sum_of_patches(x)), classes);
}

// Patch by patch.
void draw_stripes(Network& net, Index label, float* pixels) {
  constexpr float slopes[classes][2] = {{1, 0}, {0, 1}, {1, 1}, {1, -1}}, quarter_turn = 1.5708F;
  const float phase = 0.5F * net.noise();
  for (Index i = 0; i < patches * patch_pixels; ++i) {
    const Index patch = i / patch_pixels, x = patch % patches_across * patch_side + i % patch_side;
    const Index y = patch / patches_across * patch_side + i % patch_pixels / patch_side;
    const float along = slopes[label][0] * static_cast<float>(x) + slopes[label][1] * static_cast<float>(y);
    pixels[i] = std::sin(quarter_turn * along + phase) + 2 * net.noise();
  }
}

}  // namespace

int main() try {
  constexpr int steps = 20;
  Network net;
  std::vector<Index> labels(batch);
  const Variable images = net.variable({batch, patches, patch_pixels});
  const Tensor loss =
      net.cross_entropy(vision_transformer(net, images), Tensor::dense(labels.data(), {batch}, imbrex::int64));

  std::cout << "target " << imbrex::target_name() << '\n';
  std::vector<float> losses;
  for (int step = 1; step <= steps; ++step) {
    for (Index i = 0; i < batch; ++i) {
      labels[i] = i % classes;
      draw_stripes(net, labels[i], static_cast<float*>(images.value.selected(0, i).data));
    }
    net.train(step);
    losses.push_back(*static_cast<float*>(loss.data));
    if (step == 1 || step % 5 == 0) std::cout << "step " << step << ": loss " << losses.back() << '\n';
  }
  return losses.back() < losses.front() / 4 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
