// Tells quickly that Python's objects are as they were, so that Dynamo's guards need not be asked again.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <unordered_set>
#include <vector>

#include "module.h"
#include "tensors.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace imbrex::binding {
namespace {

traverseproc traverse_of(PyObject* object) {
  if (PyType_IS_GC(Py_TYPE(object)) == 0) return nullptr;
  return reinterpret_cast<traverseproc>(PyType_GetSlot(Py_TYPE(object), Py_tp_traverse));
}

// Notes what each object that can be reached from a root refers to, as the collector of cycles sees it. So it notices
// a new attribute, hook, submodule or class, and any change to a container. It holds all those objects, or another one
// could take an address of theirs.
class Snapshot {
 public:
  // It does not look into instances of the `opaque` types, into a dict's values for the `unread` keys, or into a
  // function's globals.
  Snapshot(nb::handle root, const nb::tuple& opaque, const nb::tuple& unread) {
    std::vector<PyObject*> waiting{root.ptr()};
    std::unordered_set<PyObject*> seen{root.ptr()};
    held_.push_back(nb::borrow(root));
    while (!waiting.empty() && referents_.size() <= most_referents) {
      PyObject* const object = waiting.back();
      waiting.pop_back();
      const std::size_t first = referents_.size();
      note(object, opaque);
      for (const nb::handle key : unread) {
        if (PyDict_CheckExact(object)) seen.insert(PyDict_GetItem(object, key.ptr()));
      }
      const bool is_function = Py_TYPE(object) == function_type();
      for (std::size_t place = first; place < referents_.size(); ++place) {
        PyObject* const referent = referents_[place];
        if ((is_function && PyDict_Check(referent)) || !seen.insert(referent).second) continue;
        held_.push_back(nb::borrow(referent));
        waiting.push_back(referent);
      }
    }
  }

  // Says whether it has reached all these objects. One of too many objects has reached none, and never holds.
  bool has_all(const nb::tuple& objects) const {
    bool has = referents_.size() <= most_referents;
    for (const nb::handle object : objects)
      has = has && std::find(referents_.begin(), referents_.end(), object.ptr()) != referents_.end();
    return has;
  }

  bool holds() const {
    if (referents_.size() > most_referents) return false;
    for (const Owner& owner : owners_) __builtin_prefetch(owner.object);  // Weights have pushed them out of the cache.
    for (PyObject* const dict : empty_dicts_) __builtin_prefetch(dict);
    const auto is_empty = [](PyObject* dict) { return PyDict_Size(dict) == 0; };
    return std::all_of(empty_dicts_.begin(), empty_dicts_.end(), is_empty) &&
           std::all_of(owners_.begin(), owners_.end(), [&](const Owner& owner) { return is_unchanged(owner); });
  }

  static int visit_held(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!nb::inst_ready(self)) return 0;
    for (const nb::object& object : nb::inst_ptr<Snapshot>(self)->held_) Py_VISIT(object.ptr());
    return 0;
  }

 private:
  static constexpr std::size_t most_referents = 1 << 15;

  struct Owner {
    PyObject* object;
    traverseproc traverse;
    std::size_t first, end;  // Its referents have these places.
  };

  struct Expected {
    PyObject* const* next;
    PyObject* const* end;
  };

  static PyTypeObject* function_type() {
    static const nb::handle type = nb::object(nb::module_::import_("types").attr("FunctionType")).release();
    return reinterpret_cast<PyTypeObject*>(type.ptr());
  }

  void note(PyObject* object, const nb::tuple& opaque) {
    const traverseproc traverse = traverse_of(object);
    if (traverse == nullptr || PyType_Check(object)) return;
    if (PyDict_Check(object) && PyDict_Size(object) == 0) return empty_dicts_.push_back(object);
    for (const nb::handle type : opaque) {
      if (PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(type.ptr())) != 0) return;
    }
    const auto append = [](PyObject* referent, void* referents) {
      static_cast<std::vector<PyObject*>*>(referents)->push_back(referent);
      return 0;
    };
    const std::size_t first = referents_.size();
    traverse(object, append, &referents_);
    owners_.push_back({object, traverse, first, referents_.size()});
  }

  bool is_unchanged(const Owner& owner) const {
    const auto differs = [](PyObject* referent, void* state) {
      Expected& expected = *static_cast<Expected*>(state);
      return static_cast<int>(expected.next == expected.end || *expected.next++ != referent);
    };
    Expected expected{referents_.data() + owner.first, referents_.data() + owner.end};
    return owner.traverse(owner.object, differs, &expected) == 0 && expected.next == expected.end;
  }

  std::vector<Owner> owners_;
  std::vector<PyObject*> empty_dicts_, referents_;
  std::vector<nb::object> held_;
};

// Describes nested arguments in numbers. Two calls with one signature differ at most in their tensors' values.
class Signature {
 public:
  // The object `apart` is described by its type alone.
  explicit Signature(nb::handle apart) : apart_(apart) {}

  // Returns false if the value has another part that is no plain tensor, constant, tuple, list or dict.
  bool add(nb::handle value, int depth = 0) {
    PyObject* const object = value.ptr();
    numbers_.push_back(reinterpret_cast<std::intptr_t>(Py_TYPE(object)));
    if (has_plain_type(value)) return add_tensor(value);
    if (PyDict_CheckExact(object) || PyTuple_CheckExact(object) || PyList_CheckExact(object))
      return depth < deepest && add_parts(value, depth + 1);
    if (PyFloat_CheckExact(object)) {
      const double number = PyFloat_AsDouble(object);
      std::memcpy(&numbers_.emplace_back(), &number, sizeof number);
    } else if (PyUnicode_CheckExact(object)) {
      numbers_.push_back(PyObject_Hash(object));
    } else if (PyLong_CheckExact(object)) {
      return nb::try_cast(value, numbers_.emplace_back());
    } else if (PyBool_Check(object)) {
      numbers_.push_back(static_cast<Index>(object == Py_True));
    } else {
      return value.is_none() || value.is(apart_);
    }
    return true;
  }

  nb::bytes bytes() const { return nb::bytes(numbers_.data(), numbers_.size() * sizeof(Index)); }

  nb::tuple tensors() const {
    nb::list list;
    for (PyObject* const tensor : tensors_) list.append(nb::handle(tensor));
    return nb::tuple(list);
  }

 private:
  static constexpr int deepest = 8;

  bool add_parts(nb::handle container, int depth) {
    numbers_.push_back(static_cast<Index>(nb::len(container)));
    bool is_plain = true;
    if (PyDict_CheckExact(container.ptr())) {
      for (const auto& [key, part] : nb::borrow<nb::dict>(container))
        is_plain = is_plain && add(key, depth) && add(part, depth);
    } else if (PyTuple_CheckExact(container.ptr())) {
      for (const nb::handle part : nb::borrow<nb::tuple>(container)) is_plain = is_plain && add(part, depth);
    } else {
      for (const nb::handle part : nb::borrow<nb::list>(container)) is_plain = is_plain && add(part, depth);
    }
    return is_plain;
  }

  // A tensor that comes again is described by where it came first, since a graph takes it only once.
  bool add_tensor(nb::handle object) {
    const auto first = std::find(tensors_.begin(), tensors_.end(), object.ptr());
    numbers_.push_back(first - tensors_.begin());
    if (first != tensors_.end()) return true;
    tensors_.push_back(object.ptr());
    const std::optional<Tensor> tensor = describe(object, nullptr);
    if (!tensor) return false;
    numbers_.insert(numbers_.end(), {static_cast<Index>(tensor->dtype.kind), tensor->dtype.bits, tensor->rank()});
    numbers_.insert(numbers_.end(), tensor->sizes.begin(), tensor->sizes.end());
    numbers_.insert(numbers_.end(), tensor->strides.begin(), tensor->strides.end());
    return true;
  }

  nb::handle apart_;
  std::vector<Index> numbers_;
  std::vector<PyObject*> tensors_;
};

// Returns the signature, and each of the tensors once.
std::optional<std::pair<nb::bytes, nb::tuple>> signature_of(nb::handle value, nb::handle apart) {
  Signature signature(apart);
  if (!signature.add(value)) return std::nullopt;
  return std::pair(signature.bytes(), signature.tensors());
}

}  // namespace

void define_sameness(nb::module_& module) {
  static const PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(Snapshot::visit_held)}, {0, nullptr}};
  nb::class_<Snapshot>(module, "Snapshot", nb::type_slots(slots))
      .def(nb::init<nb::handle, const nb::tuple&, const nb::tuple&>(), "root"_a, "opaque"_a, "unread"_a)
      .def("has_all", &Snapshot::has_all, "objects"_a)
      .def("holds", &Snapshot::holds);
  module.def("signature_of", signature_of, "value"_a, "apart"_a);
}

}  // namespace imbrex::binding
