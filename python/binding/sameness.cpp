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

// A dict's own function leaves out the keys if they are all strings.
int traverse_dict(PyObject* dict, visitproc visit, void* arg) {
  PyObject *key = nullptr, *value = nullptr;
  for (Py_ssize_t place = 0; PyDict_Next(dict, &place, &key, &value) != 0;) {
    Py_VISIT(key);
    Py_VISIT(value);
  }
  return 0;
}

// Returns null for an object that a snapshot never looks into.
traverseproc traverse_of(PyObject* object) {
  if (PyType_IS_GC(Py_TYPE(object)) == 0 || PyType_Check(object)) return nullptr;
  if (PyDict_CheckExact(object)) return traverse_dict;
  return reinterpret_cast<traverseproc>(PyType_GetSlot(Py_TYPE(object), Py_tp_traverse));
}

// Returns a number that changes with a dict's contents, which spares reading those. It is zero where there is none.
std::uint64_t version_of([[maybe_unused]] PyObject* object) {
#if PY_VERSION_HEX < 0x030C0000
  if (PyDict_CheckExact(object)) return reinterpret_cast<PyDictObject*>(object)->ma_version_tag;
#endif
  return 0;
}

nb::tuple tuple_of(const std::vector<PyObject*>& objects) {
  nb::list list;
  for (PyObject* const object : objects) list.append(nb::handle(object));
  return nb::tuple(list);
}

// Notes what some objects refer to, as the collector of cycles sees it. So it notices a new attribute or class, and any
// change to a container.
//
// It keeps no such object alive. Each is looked at only after one that refers to it, so its address is then valid, and
// a newer object there passes only with the same type and referents. That would not tell two numbers apart, so the
// referents that have none of their own are held.
class Snapshot {
 public:
  // It looks into the root, and from there into the `watched` objects. `wanted` are those that `take` returns.
  Snapshot(nb::handle root, const nb::tuple& watched, const nb::tuple& wanted) : root_(root.ptr()) {
    std::unordered_set<PyObject*> unseen;
    for (const nb::handle object : watched) unseen.insert(object.ptr());
    unseen.erase(root_);
    note(root_);
    for (std::size_t next = 0; next < referents_.size();) {  // `note` adds to them.
      PyObject* const referent = referents_[next++];
      const bool is_watched = unseen.erase(referent) > 0;
      if (traverse_of(referent) == nullptr) {
        held_.push_back(nb::borrow(referent));
      } else if (is_watched) {
        note(referent);
      }
    }
    for (const nb::handle object : wanted) {
      is_usable_ = is_usable_ && std::find(referents_.begin(), referents_.end(), object.ptr()) != referents_.end();
      wanted_.push_back(object.ptr());
    }
  }

  // Returns nothing if anything has changed, or if a wanted object was not found.
  std::optional<nb::tuple> take(nb::handle root) const {
    if (!is_usable_ || root.ptr() != root_) return std::nullopt;
    for (const Owner& owner : owners_) __builtin_prefetch(owner.object);  // Weights have pushed them out of the caches.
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
  struct Owner {
    PyObject* object;
    PyTypeObject* type;
    traverseproc traverse;  // It is null for an empty dict, as most of a module's are.
    std::uint64_t version;
    std::size_t first, end;  // Its referents have these places.
  };

  struct Expected {
    PyObject* const* next;
    PyObject* const* end;
  };

  void note(PyObject* object) {
    const auto append = [](PyObject* referent, void* referents) {
      static_cast<std::vector<PyObject*>*>(referents)->push_back(referent);
      return 0;
    };
    const std::size_t first = referents_.size();
    const traverseproc traverse = PyDict_Check(object) && PyDict_Size(object) == 0 ? nullptr : traverse_of(object);
    if (traverse != nullptr) traverse(object, append, &referents_);
    owners_.push_back({object, Py_TYPE(object), traverse, version_of(object), first, referents_.size()});
  }

  bool is_unchanged(const Owner& owner) const {
    if (Py_TYPE(owner.object) != owner.type) return false;
    if (owner.traverse == nullptr) return PyDict_Size(owner.object) == 0;
    if (owner.version != 0 && version_of(owner.object) == owner.version) return true;
    const auto differs = [](PyObject* referent, void* state) {
      Expected& expected = *static_cast<Expected*>(state);
      if (expected.next == expected.end || *expected.next != referent) return 1;
      ++expected.next;
      return 0;
    };
    Expected expected{referents_.data() + owner.first, referents_.data() + owner.end};
    return owner.traverse(owner.object, differs, &expected) == 0 && expected.next == expected.end;
  }

  PyObject* root_;
  bool is_usable_ = true;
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
      .def(nb::init<nb::handle, const nb::tuple&, const nb::tuple&>(), "root"_a, "watched"_a, "wanted"_a)
      .def("take", &Snapshot::take, "root"_a);
  module.def("signature_of", signature_of, "value"_a, "apart"_a.none());
}

}  // namespace imbrex::binding
