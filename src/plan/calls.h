// Holds the arguments of a plan's steps, evaluated for one layout.
//
// Every layer of a model runs the same layout, with caches that its weights have just emptied. So the expressions are
// evaluated once, and a run only writes each tensor's address.
#pragma once

#include "plan/definition.h"

namespace imbrex::plan {

class Calls {
 public:
  // Says where one tensor among the values lies.
  struct Place {
    Tensor* tensor;
    Buffer buffer;
    Index offset;  // It counts bytes from the start of the input, the output or the arena.
    bool is_as_given;
  };

  struct Call {
    std::vector<ops::Value> values;
    std::vector<Place> places;
  };

  Calls(const Definition& definition, const Layout& layout);
  Calls(const Calls&) = delete;
  Calls& operator=(const Calls&) = delete;
  ~Calls() = default;

  Call& operator[](std::size_t step) { return calls_[step]; }

 private:
  std::vector<Call> calls_;
};

}  // namespace imbrex::plan
