// A plan: a fixed list of operators over views of buffers, whose sizes are expressions. It is plain data with nothing
// of a target in it, and it serves every set of inputs that fits. docs/internals/plans.md has an example.
//
// A wrong plan throws ArgumentError before any step runs, unless only an operator can see the fault. Once a plan has
// matched, it no longer changes, and any number of threads may match and run it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "imbrex/table.h"

#pragma GCC visibility push(default)

namespace imbrex::plan {

// An integer expression over a plan's variables. Division and remainder round down, as Python's do.
class Size {
 public:
  enum class Kind : std::uint8_t { constant, variable, sum, product, quotient, remainder, max, min };

  Size(Index constant = 0) : number_(constant) {}

  // Applies a kind that has two operands.
  static Size combine(Kind kind, const Size& a, const Size& b);

  // Throws ArgumentError on an overflow or a division by zero.
  Index value(const std::vector<Index>& variables) const { return node_ ? node_value(variables) : number_; }

  // Returns the number of the variable, if the expression is nothing else.
  std::optional<Index> lone_variable() const { return kind_ == Kind::variable ? number_ : std::optional<Index>(); }

  bool is_constant(Index value) const { return kind_ == Kind::constant && number_ == value; }
  std::string text() const;

 private:
  friend class Plan;
  struct Node;

  static Size variable(Index number, std::string name);
  Index node_value(const std::vector<Index>& variables) const;

  Kind kind_ = Kind::constant;
  Index number_;  // This is a constant's value, or a variable's number.
  std::shared_ptr<const Node> node_;
};

inline Size operator+(const Size& a, const Size& b) { return Size::combine(Size::Kind::sum, a, b); }
inline Size operator*(const Size& a, const Size& b) { return Size::combine(Size::Kind::product, a, b); }
inline Size operator-(const Size& a, const Size& b) { return a + -1 * b; }
inline Size operator/(const Size& a, const Size& b) { return Size::combine(Size::Kind::quotient, a, b); }
inline Size operator%(const Size& a, const Size& b) { return Size::combine(Size::Kind::remainder, a, b); }
inline Size max(const Size& a, const Size& b) { return Size::combine(Size::Kind::max, a, b); }
inline Size min(const Size& a, const Size& b) { return Size::combine(Size::Kind::min, a, b); }

using Sizes = std::vector<Size>;

Sizes contiguous_strides(const Sizes& sizes);

enum class Relation : std::uint8_t { equal, unequal, at_most, less };

// Types have PyTorch's names, such as "bfloat16".
std::string_view name_of(DType dtype);
std::optional<DType> dtype_named(std::string_view name);

// A plan numbers the buffers of each role apart, in the order in which they are declared.
struct Buffer {
  enum class Role : std::uint8_t { input, output, temporary };

  Role role;
  std::size_t number;
};

// A tensor in a buffer. Its members return other views of the same memory, as those of Tensor do.
struct View {
  Buffer buffer;
  DType dtype = float32;
  Size byte_offset = 0;
  Sizes sizes = {}, strides = {};  // Strides are in elements.
  bool is_as_given = false;        // The view is whatever tensor the buffer is at run time, and has no other members.

  View moved(int from, int to) const;
  View narrowed(int axis, const Size& first, const Size& count) const;
  View split(int axis, const Size& inner) const;
  View unsqueezed(int axis) const;
};

// What a step passes for one parameter. An enumerator is given by its name.
struct Argument {
  Argument() = default;
  Argument(bool flag) : value(flag) {}
  Argument(int number) : value(Size(number)) {}
  Argument(Index number) : value(Size(number)) {}
  Argument(double number) : value(number) {}
  Argument(const char* name) : value(std::string(name)) {}
  Argument(std::string name) : value(std::move(name)) {}
  Argument(Size size) : value(std::move(size)) {}
  Argument(View view) : value(std::move(view)) {}

  template <class Element>
  Argument(const std::vector<Element>& list) : value(std::vector<Argument>(list.begin(), list.end())) {}

  std::variant<std::monostate, bool, double, std::string, Size, View, std::vector<Argument>> value;
};

using NamedArguments = std::vector<std::pair<std::string, Argument>>;

struct Definition;
class Calls;

// The sizes of a plan for one set of values of its variables, and the place of each temporary in the arena.
class Layout {
 public:
  const std::vector<Index>& variables() const { return variables_; }
  Index value(const Size& size) const { return size.value(variables_); }
  Index arena_bytes() const { return arena_bytes_; }
  Index offset_in_arena(const Buffer& temporary) const { return offsets_.at(temporary.number); }

 private:
  friend class Plan;
  friend class Run;

  Layout(std::shared_ptr<const Definition> definition, std::vector<Index> variables);

  // Says whether each input is what the plan declares for these variables.
  bool fits(const std::vector<ops::Value>& inputs) const;

  std::shared_ptr<const Definition> definition_;
  std::vector<Index> variables_, offsets_;
  Index arena_bytes_ = 0;
  std::vector<ops::Value> input_forms_;
  mutable std::shared_ptr<Calls> idle_calls_;  // A run borrows these, or makes its own while another has them.
};

// What the caller lends to a run. The memory must be where the context's operators can reach it.
class Host {
 public:
  virtual ~Host() = default;

  // Returns memory that is aligned to 64 bytes and lasts as long as the run. It is not asked for zero bytes.
  virtual void* allocate_arena(Index bytes) = 0;

  // Returns a tensor with the type, sizes and strides of `form`. The output of `keep_input` is asked for when its step
  // runs, and again if the first form does not serve.
  virtual Tensor allocate_output(std::size_t number, const Tensor& form, bool is_gradient) = 0;

  // Foreign steps are numbered in their order. By default this throws ArgumentError.
  virtual void run_foreign_step(std::size_t number, const std::vector<ops::Value>& values);
};

// A host that takes the arena and the outputs from the context's workspace, and gives them back when it is destroyed.
class WorkspaceHost : public Host {
 public:
  explicit WorkspaceHost(const Context& context) : temporaries_(context) {}

  void* allocate_arena(Index bytes) override;
  Tensor allocate_output(std::size_t number, const Tensor& form, bool is_gradient) override;

 private:
  Temporaries temporaries_;
};

struct StepReport {
  double seconds = 0;  // A modelled target gives its model's time. A GPU gives the time to launch, since no call waits.
  PrecisionCounts counts;
};

// A tensor or an Index for each input, in their order. An ignored input may have any value.
using Inputs = std::vector<ops::Value>;

class Plan {
 public:
  Plan();
  Plan(Plan&&) = default;
  Plan& operator=(Plan&&) = default;

  // A variable takes its value from the first size, stride or number among the inputs where it stands alone. Every
  // other one must then equal its expression, except for the stride of an axis of size one.
  Size variable(std::string name = {});
  void require(const Size& a, Relation relation, const Size& b);

  View input_tensor(DType dtype, const Sizes& sizes) { return input_tensor(dtype, sizes, contiguous_strides(sizes)); }
  View input_tensor(DType dtype, const Sizes& sizes, const Sizes& strides);
  void input_number(const Size& number);
  View input_as_given();
  void input_ignored();

  // A temporary has its place in the arena from the first step that uses it to the last.
  Buffer temporary(const Size& bytes);
  View temporary(DType dtype, const Sizes& sizes);

  // The strides must leave no gaps. `is_gradient` is only passed on to the host.
  View output(DType dtype, const Sizes& sizes) { return output(dtype, sizes, contiguous_strides(sizes)); }
  View output(DType dtype, const Sizes& sizes, const Sizes& strides, bool is_gradient = false);

  // Adds a call of an operator of table.h. The precision replaces that of the run's context.
  void step(std::string_view name, const NamedArguments& arguments, Precision precision = Precision::highest,
            NumberFormat fp8 = NumberFormat::float32);

  // Adds a step and an output, which keep the input of linear layers for their weights' gradients. The output is what
  // `ops::round_input` makes if that serves all the weights, and otherwise a contiguous copy of the input.
  View keep_input(const View& input, const std::vector<View>& weights, Precision precision);

  // Adds a step that the host runs. It may read and write all its views.
  void foreign_step(std::string label, std::vector<Argument> arguments);

  std::size_t step_count() const;

  // Returns a line for each input, requirement, output, temporary and step.
  std::string text() const;

  // Returns null if the inputs do not fit. Memory is planned only if they fit neither of the last two layouts.
  std::shared_ptr<const Layout> match(const Inputs& inputs) const;

  bool is_plan_of(const Layout& layout) const { return layout.definition_ == definition_; }

  // Matches the inputs, runs the steps, and returns the outputs. Each step adds an entry to `report`, if there is one.
  std::vector<Tensor> run(const Context& context, const Inputs& inputs, Host& host,
                          std::vector<StepReport>* report = nullptr) const;

 private:
  Definition& editable();

  std::shared_ptr<Definition> definition_;
  // Layers of two kinds may take turns, as when one has a sliding window.
  mutable std::shared_ptr<const Layout> last_layout_, earlier_layout_;
};

// `Plan::run` in two parts, for a caller that holds a lock while it allocates, as Python does. The layout, the inputs
// and the host must outlive it.
class Run {
 public:
  // Checks that the inputs fit the layout, and allocates the arena and every output whose form is known.
  Run(const Layout& layout, const Inputs& inputs, Host& host);
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run();

  void run_steps(const Context& context, std::vector<StepReport>* report = nullptr);
  const std::vector<Tensor>& outputs() const { return outputs_; }

 private:
  void run_step(const Context& context, std::size_t number);
  void run_feeding(const Context& context, std::size_t producer);
  const std::vector<ops::Value>& values_of(std::size_t step);
  void keep_input(const Context& context, const std::vector<ops::Value>& values, std::size_t output);
  const Tensor& allocate_output(std::size_t number, const Tensor& form);

  const Layout& layout_;
  const Inputs& inputs_;
  Host& host_;
  char* arena_ = nullptr;
  std::vector<Tensor> outputs_;
  std::shared_ptr<Calls> calls_;
};

}  // namespace imbrex::plan

#pragma GCC visibility pop
