// Tells quickly that Python's objects are as they were, so that Dynamo's guards need not be asked again.
#include <nanobind/stl/optional.h>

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

nb::tuple tuple_of(const std::vector<PyObject*>& objects) {
  nb::list list;
  for (PyObject* const object : objects) list.append(nb::handle(object));
  return nb::tuple(list);
}

// Notes what each object that can be reached from a root refers to, as the collector of cycles sees it. So it notices
// a new attribute, hook, submodule or class, and any change to a container.
//
// It keeps no such object alive. Each is looked at only after one that refers to it, so its address is then valid, and
// a newer object there passes only with the same type and referents. That would not tell two numbers apart, so the
// objects that it does not look into are held.
class Snapshot {
 public:
  // It does not look into instances of the `opaque` types, into a dict's values for the `unread` keys, or into a
  // function's globals. `wanted` are the objects that `take` returns. If it `is_shallow`, it looks only into the root
  // and into what that refers to.
  Snapshot(nb::handle root, const nb::tuple& wanted, const nb::tuple& opaque, const nb::tuple& unread, bool is_shallow)
      : root_(root.ptr()) {
    std::vector<PyObject*> waiting{root_};
    std::unordered_set<PyObject*> seen{root_};
    while (!waiting.empty() && referents_.size() <= most_referents) {
      PyObject* const object = waiting.back();
      waiting.pop_back();
      const std::size_t first = referents_.size();
      note(object, opaque);
      for (const nb::handle key : unread) {
        if (PyDict_CheckExact(object)) seen.insert(PyDict_GetItem(object, key.ptr()));
      }
      const bool is_function = Py_TYPE(object) == function_type();
      for (std::size_t place = first; place < referents_.size() && (!is_shallow || object == root_); ++place) {
        PyObject* const referent = referents_[place];
        if (!(is_function && PyDict_Check(referent)) && seen.insert(referent).second) waiting.push_back(referent);
      }
    }
    is_usable_ = waiting.empty();
    for (const nb::handle object : wanted) {
      is_usable_ = is_usable_ && std::find(referents_.begin(), referents_.end(), object.ptr()) != referents_.end();
      wanted_.push_back(object.ptr());
    }
  }

  // Returns nothing if anything has changed, if there were too many objects, or if a wanted one was not among them.
  std::optional<nb::tuple> take(nb::handle root) const {
    if (!is_usable_ || root.ptr() != root_) return std::nullopt;
    for (const Owner& owner : owners_) __builtin_prefetch(owner.object);  // Weights have pushed them out of the cache.
    if (!std::all_of(owners_.begin(), owners_.end(), [&](const Owner& owner) { return is_unchanged(owner); }))
      return std::nullopt;
    return tuple_of(wanted_);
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
    PyTypeObject* type;
    traverseproc traverse;   // It is null for an empty dict, as most of a module's are.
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
    traverseproc traverse = traverse_of(object);
    bool is_opaque = traverse == nullptr || PyType_Check(object);
    for (const nb::handle type : opaque)
      is_opaque = is_opaque || PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
    if (is_opaque) return held_.push_back(nb::borrow(object));
    const auto append = [](PyObject* referent, void* referents) {
      static_cast<std::vector<PyObject*>*>(referents)->push_back(referent);
      return 0;
    };
    const std::size_t first = referents_.size();
    if (PyDict_Check(object) && PyDict_Size(object) == 0) {
      traverse = nullptr;
    } else {
      traverse(object, append, &referents_);
    }
    owners_.push_back({object, Py_TYPE(object), traverse, first, referents_.size()});
  }

  bool is_unchanged(const Owner& owner) const {
    if (Py_TYPE(owner.object) != owner.type) return false;
    if (owner.traverse == nullptr) return PyDict_Size(owner.object) == 0;
    const auto differs = [](PyObject* referent, void* state) {
      Expected& expected = *static_cast<Expected*>(state);
      return static_cast<int>(expected.next == expected.end || *expected.next++ != referent);
    };
    Expected expected{referents_.data() + owner.first, referents_.data() + owner.end};
    return owner.traverse(owner.object, differs, &expected) == 0 && expected.next == expected.end;
  }

  PyObject* root_;
  bool is_usable_;
  std::vector<Owner> owners_;  // Each comes after one that refers to it.
  std::vector<PyObject*> referents_, wanted_;
  std::vector<nb::object> held_;
};

// Describes nested arguments in numbers: their structure, and the layouts of their tensors. Two calls with one
// signature differ at most in their tensors' values.
class Signature {
 public:
  // The object `apart` is described by its type alone.
  explicit Signature(nb::handle apart) : apart_(apart) {}

  // Returns false if the value has another part that is no plain tensor, constant, tuple, list or dict.
  bool add(nb::handle value, int depth = 0) {
    PyObject* const object = value.ptr();
    structure_.push_back(reinterpret_cast<std::intptr_t>(Py_TYPE(object)));
    if (has_plain_type(value)) return add_tensor(value);
    if (PyDict_CheckExact(object) || PyTuple_CheckExact(object) || PyList_CheckExact(object))
      return depth < deepest && add_parts(value, depth + 1);
    if (PyFloat_CheckExact(object)) {
      const double number = PyFloat_AsDouble(object);
      std::memcpy(&structure_.emplace_back(), &number, sizeof number);
    } else if (PyUnicode_CheckExact(object)) {
      structure_.push_back(PyObject_Hash(object));
    } else if (PyLong_CheckExact(object)) {
      return nb::try_cast(value, structure_.emplace_back());
    } else if (PyBool_Check(object)) {
      structure_.push_back(static_cast<Index>(object == Py_True));
    } else {
      return value.is_none() || value.is(apart_);
    }
    return true;
  }

  nb::tuple parts() const {
    const auto bytes_of = [](const std::vector<Index>& all) {
      return nb::bytes(all.data(), all.size() * sizeof(Index));
    };
    return nb::make_tuple(bytes_of(structure_), bytes_of(layouts_), tuple_of(tensors_));
  }

 private:
  static constexpr int deepest = 8;

  bool add_parts(nb::handle container, int depth) {
    structure_.push_back(static_cast<Index>(nb::len(container)));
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
    structure_.push_back(first - tensors_.begin());
    if (first != tensors_.end()) return true;
    tensors_.push_back(object.ptr());
    const std::optional<Tensor> tensor = describe(object, nullptr);
    if (!tensor) return false;
    layouts_.insert(layouts_.end(), {static_cast<Index>(tensor->dtype.kind), tensor->dtype.bits, tensor->rank()});
    layouts_.insert(layouts_.end(), tensor->sizes.begin(), tensor->sizes.end());
    layouts_.insert(layouts_.end(), tensor->strides.begin(), tensor->strides.end());
    return true;
  }

  nb::handle apart_;
  std::vector<Index> structure_, layouts_;
  std::vector<PyObject*> tensors_;
};

// Returns the structure, the layouts, and each of the tensors once.
std::optional<nb::tuple> signature_of(nb::handle value, nb::handle apart) {
  Signature signature(apart);
  if (!signature.add(value)) return std::nullopt;
  return signature.parts();
}

}  // namespace

void define_sameness(nb::module_& module) {
  static const PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(Snapshot::visit_held)}, {0, nullptr}};
  nb::class_<Snapshot>(module, "Snapshot", nb::type_slots(slots))
      .def(nb::init<nb::handle, const nb::tuple&, const nb::tuple&, const nb::tuple&, bool>(), "root"_a, "wanted"_a,
           "opaque"_a, "unread"_a, "is_shallow"_a)
      .def("take", &Snapshot::take, "root"_a);
  module.def("signature_of", signature_of, "value"_a, "apart"_a.none());
}

}  // namespace imbrex::binding
