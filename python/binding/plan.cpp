// Lets Python build a plan, match it to PyTorch's tensors, and run it in memory that PyTorch allocates.
#include "imbrex/plan.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "context.h"
#include "module.h"
#include "tensors.h"
#include "thread_model.h"
#include "weight_periods.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace imbrex::binding {
namespace {

using plan::Argument;
using plan::Buffer;
using plan::Size;
using plan::Sizes;
using plan::View;

struct ForeignStep {
  nb::object function;
  std::vector<Argument> arguments;
};

struct PythonPlan {
  plan::Plan plan;
  std::vector<ForeignStep> foreign_steps;
};

struct PythonLayout {
  std::shared_ptr<const plan::Layout> layout;
};

// A foreign step's function may refer to its own plan, so Python's collector of cycles has to see it.
int visit_functions(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (!nb::inst_ready(self)) return 0;
  for (const ForeignStep& step : nb::inst_ptr<PythonPlan>(self)->foreign_steps) Py_VISIT(step.function.ptr());
  return 0;
}

int drop_functions(PyObject* self) {
  if (!nb::inst_ready(self)) return 0;
  for (ForeignStep& step : nb::inst_ptr<PythonPlan>(self)->foreign_steps) step.function = nb::none();
  return 0;
}

template <class Enumerator>
Enumerator named(std::string_view name, std::initializer_list<std::pair<std::string_view, Enumerator>> choices) {
  std::string known;
  for (const auto& [choice, enumerator] : choices) {
    if (choice == name) return enumerator;
    known += (known.empty() ? "" : ", ") + std::string(choice);
  }
  throw std::invalid_argument("plan: '" + std::string(name) + "' is none of " + known);
}

Size::Kind kind_named(std::string_view name) {
  using Kind = Size::Kind;
  return named<Kind>(name, {{"+", Kind::sum},
                            {"*", Kind::product},
                            {"//", Kind::quotient},
                            {"%", Kind::remainder},
                            {"max", Kind::max},
                            {"min", Kind::min}});
}

plan::Relation relation_named(std::string_view name) {
  using plan::Relation;
  return named<Relation>(
      name, {{"==", Relation::equal}, {"!=", Relation::unequal}, {"<=", Relation::at_most}, {"<", Relation::less}});
}

DType type_named(std::string_view name) {
  if (const std::optional<DType> dtype = plan::dtype_named(name)) return *dtype;
  throw std::invalid_argument("plan: there is no type named '" + std::string(name) + "'");
}

Context with_precision(std::string_view name) {
  Context context;
  set_precision(context, name);
  return context;
}

// PyTorch's types live to the end of the process. The GIL guards the list.
nb::handle torch_type_of(DType dtype) {
  static std::vector<std::pair<DType, nb::handle>> known;
  for (const auto& [known_dtype, torch_type] : known) {
    if (known_dtype == dtype) return torch_type;
  }
  nb::object torch_type = nb::module_::import_("torch").attr(std::string(plan::name_of(dtype)).c_str());
  return known.emplace_back(dtype, torch_type.release()).second;
}

template <class Numbers>
nb::tuple tuple_of(const Numbers& numbers) {
  nb::list list;
  for (const Index number : numbers) list.append(number);
  return nb::tuple(list);
}

Argument argument_of(nb::handle value) {
  if (nb::isinstance<View>(value)) return nb::cast<View>(value);
  if (nb::isinstance<Size>(value)) return nb::cast<Size>(value);
  if (value.is_none()) return {};
  if (nb::isinstance<nb::bool_>(value)) return nb::cast<bool>(value);
  if (Index number = 0; nb::isinstance<nb::int_>(value) && nb::try_cast(value, number)) return number;
  if (nb::isinstance<nb::float_>(value)) return nb::cast<double>(value);
  if (nb::isinstance<nb::str>(value)) return nb::cast<std::string>(value);
  if (!nb::isinstance<nb::list>(value) && !nb::isinstance<nb::tuple>(value))
    throw nb::type_error(("plan: a step cannot take " + std::string(nb::repr(value).c_str())).c_str());
  std::vector<Argument> list;
  for (const nb::handle element : value) list.push_back(argument_of(element));
  return list;
}

// Whatever is neither an int nor an ordinary tensor on that device is left empty, and so fits only an ignored input.
plan::Inputs inputs_of(const nb::tuple& objects, const Device* device) {
  plan::Inputs inputs(objects.size());
  for (std::size_t place = 0; place < inputs.size(); ++place) {
    const nb::handle object = objects[place];
    if (has_plain_type(object)) {
      if (const std::optional<Tensor> tensor = describe(object, device)) inputs[place] = *tensor;
    } else if (Index number = 0; PyLong_CheckExact(object.ptr()) && nb::try_cast(object, number)) {
      inputs[place] = number;
    }
  }
  return inputs;
}

std::optional<PythonLayout> match(const PythonPlan& self, const nb::tuple& objects) {
  plan::Inputs inputs = inputs_of(objects, nullptr);
  for (std::size_t place = 0; place < inputs.size(); ++place) {
    const auto* tensor = std::get_if<Tensor>(&inputs[place]);
    if (tensor != nullptr && !is_readable(objects[place], *tensor)) inputs[place] = {};
  }
  std::shared_ptr<const plan::Layout> layout = self.plan.match(inputs);
  return layout ? PythonLayout{std::move(layout)} : std::optional<PythonLayout>();
}

// Holds the GIL, and takes its own lifetime off the thread model's work, which counts only the operators' time.
class InPython {
 public:
  InPython() = default;
  InPython(const InPython&) = delete;
  InPython& operator=(const InPython&) = delete;
  ~InPython() { thread_model.work -= watch_.seconds(); }

 private:
  Stopwatch watch_;
  nb::gil_scoped_acquire gil_;
};

struct Allocators {
  nb::handle arena, small, large;
  Index least_large_bytes;
};

class TorchHost final : public plan::Host {
 public:
  TorchHost(const PythonPlan& plan, const nb::tuple& inputs, const Allocators& allocators, const Device* device)
      : plan_(plan), inputs_(inputs), allocators_(allocators), device_(device) {}

  void* allocate_arena(Index bytes) override {
    const InPython in_python;
    arena_ = allocators_.arena(bytes);
    const Tensor arena = tensor_of(arena_, device_, "plan", "an allocator's result");
    const bool is_bytes = arena.dtype == uint8 && arena.strides == Dims{1};
    if (!is_bytes || arena.sizes[0] < bytes)
      throw ArgumentError("plan: the arena was not allocated with the type and size that were asked for");
    return arena.data;
  }

  Tensor allocate_output(std::size_t number, const Tensor& form, bool is_gradient) override {
    const InPython in_python;
    outputs_.resize(std::max(outputs_.size(), number + 1));
    outputs_[number].reset();  // A first form that did not serve goes before the second comes.
    return allocate(form, is_gradient, outputs_[number]);
  }

  void run_foreign_step(std::size_t number, const std::vector<ops::Value>& values) override {
    const InPython in_python;
    const ForeignStep& step = plan_.foreign_steps[number];
    step.function(*list_of(step.arguments, values));
  }

  const std::vector<nb::object>& outputs() const { return outputs_; }

 private:
  Tensor allocate(const Tensor& form, bool is_gradient, nb::object& object) const {
    const nb::tuple sizes = tuple_of(form.sizes), strides = tuple_of(form.strides);
    const nb::handle dtype = torch_type_of(form.dtype);
    const bool is_large = form.elements() * (form.dtype.bits / 8) >= allocators_.least_large_bytes;
    object =
        is_large ? allocators_.large(sizes, strides, dtype, is_gradient) : allocators_.small(sizes, strides, dtype);
    return tensor_of(object, device_, "plan", "an allocator's result");
  }

  nb::handle owner_of(const Buffer& buffer) const {
    switch (buffer.role) {
      case Buffer::Role::input: return inputs_[buffer.number];
      case Buffer::Role::output: return outputs_[buffer.number];
      default: return arena_;
    }
  }

  nb::object object_of(const Argument& argument, const ops::Value& value) const {
    if (const auto* view = std::get_if<View>(&argument.value))
      return lend(std::get<Tensor>(value), owner_of(view->buffer), device_);
    if (const auto* list = std::get_if<std::vector<Argument>>(&argument.value))
      return list_of(*list, std::get<std::vector<ops::Value>>(value));
    if (const auto* size = std::get_if<Index>(&value)) return nb::cast(*size);
    if (const auto* flag = std::get_if<bool>(&value)) return nb::cast(*flag);
    if (const auto* number = std::get_if<double>(&value)) return nb::cast(*number);
    if (const auto* name = std::get_if<std::string>(&value)) return nb::cast(*name);
    return nb::none();
  }

  nb::list list_of(const std::vector<Argument>& arguments, const std::vector<ops::Value>& values) const {
    nb::list list;
    for (std::size_t place = 0; place < values.size(); ++place) list.append(object_of(arguments[place], values[place]));
    return list;
  }

  const PythonPlan& plan_;
  const nb::tuple& inputs_;
  Allocators allocators_;
  const Device* device_;
  nb::object arena_ = nb::none();
  std::vector<nb::object> outputs_;
};

std::vector<nb::object> run(const PythonPlan& self, const PythonLayout& layout, const nb::tuple& objects,
                            nb::handle take_arena, nb::handle allocate_small, nb::handle allocate_large,
                            Index least_large_bytes, const Device* device, std::optional<nb::list> report) {
  if (!self.plan.is_plan_of(*layout.layout)) throw ArgumentError("plan: the layout is of another plan");
  const CallContext context(device, "int8");  // Each step has its own precision, and only int8 reads IMBREX_FORCE.
  const plan::Inputs inputs = inputs_of(objects, device);
  for (std::size_t place = 0; place < inputs.size(); ++place) {
    if (const auto* tensor = std::get_if<Tensor>(&inputs[place])) note_version(objects[place], *tensor);
  }
  TorchHost host(self, objects, {take_arena, allocate_small, allocate_large, least_large_bytes}, device);
  const TimedOperator timed;
  plan::Run run(*layout.layout, inputs, host);
  std::vector<plan::StepReport> steps;
  {
    const nb::gil_scoped_release unlocked;
    run.run_steps(context.get(), report ? &steps : nullptr);
  }
  for (const plan::StepReport& step : steps)
    report->append(nb::make_tuple(step.seconds, step.counts.narrow, step.counts.guarded, step.counts.int8));
  return host.outputs();
}

void define_handles(nb::module_& module) {
  nb::class_<Size>(module, "Size").def("__str__", &Size::text);
  const nb::class_<Buffer> buffer(module, "Buffer");
  const nb::class_<View> view(module, "View");
  nb::class_<PythonLayout>(module, "Layout")
      .def_prop_ro("variables", [](const PythonLayout& self) { return tuple_of(self.layout->variables()); })
      .def_prop_ro("arena_bytes", [](const PythonLayout& self) { return self.layout->arena_bytes(); })
      .def("value", [](const PythonLayout& self, const Size& size) { return self.layout->value(size); }, "size"_a);
}

void define_sizes(nb::class_<PythonPlan>& plans) {
  const auto combine = [](const PythonPlan& /*self*/, std::string_view kind, const Size& a, const Size& b) {
    return Size::combine(kind_named(kind), a, b);
  };
  const auto require = [](PythonPlan& self, const Size& a, std::string_view relation, const Size& b) {
    self.plan.require(a, relation_named(relation), b);
  };
  plans.def("constant", [](const PythonPlan& /*self*/, Index value) { return Size(value); }, "value"_a);
  plans.def("variable", [](PythonPlan& self) { return self.plan.variable(); });
  plans.def("combine", combine, "kind"_a, "a"_a, "b"_a);
  plans.def("require", require, "a"_a, "relation"_a, "b"_a);
}

void define_buffers(nb::class_<PythonPlan>& plans) {
  const auto input_tensor = [](PythonPlan& self, std::string_view dtype, const Sizes& sizes, const Sizes& strides) {
    return self.plan.input_tensor(type_named(dtype), sizes, strides).buffer;
  };
  const auto output = [](PythonPlan& self, std::string_view dtype, const Sizes& sizes, const Sizes& strides,
                         bool is_gradient) {
    return self.plan.output(type_named(dtype), sizes, strides, is_gradient).buffer;
  };
  const auto view = [](const PythonPlan& /*self*/, const Buffer& buffer, std::string_view dtype,
                       const Size& byte_offset, const Sizes& sizes,
                       const Sizes& strides) { return View{buffer, type_named(dtype), byte_offset, sizes, strides}; };
  plans.def("input_tensor", input_tensor, "dtype"_a, "sizes"_a, "strides"_a);
  plans.def("input_number", [](PythonPlan& self, const Size& size) { self.plan.input_number(size); }, "size"_a);
  plans.def("input_as_given", [](PythonPlan& self) { return self.plan.input_as_given(); });
  plans.def("input_ignored", [](PythonPlan& self) { self.plan.input_ignored(); });
  plans.def("temporary", [](PythonPlan& self, const Size& bytes) { return self.plan.temporary(bytes); }, "bytes"_a);
  plans.def("output", output, "dtype"_a, "sizes"_a, "strides"_a, "is_gradient"_a = false);
  plans.def("view", view, "buffer"_a, "dtype"_a, "byte_offset"_a, "sizes"_a, "strides"_a);
}

void define_steps(nb::class_<PythonPlan>& plans) {
  const auto step = [](PythonPlan& self, std::string_view name, std::string_view precision, const nb::dict& values) {
    plan::NamedArguments arguments;
    for (const auto& [parameter, value] : values)
      arguments.emplace_back(nb::cast<std::string>(parameter), argument_of(value));
    const Context settings = with_precision(precision);
    self.plan.step(name, arguments, settings.precision, settings.fp8);
  };
  const auto keep_input = [](PythonPlan& self, const View& input, const std::vector<View>& weights,
                             std::string_view precision) {
    return self.plan.keep_input(input, weights, with_precision(precision).precision);
  };
  const auto foreign_step = [](PythonPlan& self, std::string label, nb::callable function, const nb::sequence& values) {
    std::vector<Argument> arguments;
    for (const nb::handle value : values) arguments.push_back(argument_of(value));
    self.plan.foreign_step(std::move(label), arguments);
    self.foreign_steps.push_back({std::move(function), std::move(arguments)});
  };
  plans.def("step", step, "operator"_a, "precision"_a, "arguments"_a);
  plans.def("keep_input", keep_input, "input"_a, "weights"_a, "precision"_a);
  plans.def("foreign_step", foreign_step, "label"_a, "function"_a, "arguments"_a);
  plans.def_prop_ro("step_count", [](const PythonPlan& self) { return self.plan.step_count(); });
}

}  // namespace

void define_plan(nb::module_& module) {
  static const PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(visit_functions)},
                                      {Py_tp_clear, reinterpret_cast<void*>(drop_functions)},
                                      {0, nullptr}};
  define_handles(module);
  nb::class_<PythonPlan> plans(module, "Plan", nb::type_slots(slots));
  plans.def(nb::init<>());
  define_sizes(plans);
  define_buffers(plans);
  define_steps(plans);
  plans.def("__str__", [](const PythonPlan& self) { return self.plan.text(); });
  plans.def("match", match, "inputs"_a);
  plans.def("run", run, "layout"_a, "inputs"_a, "take_arena"_a, "allocate_small"_a, "allocate_large"_a,
            "least_large_bytes"_a, "device"_a.none(), "report"_a.none());
}

}  // namespace imbrex::binding
