#pragma once

// The first half of padding a graph: the shape that each value takes if nothing asks for another.

#include <map>

#include "bounds/judge.h"
#include "bounds/shape.h"
#include "ir/graph.h"

namespace torus::bounds {

/// What a parameter of a graph will be given.
struct Input {
  /// Null if it is not padded.
  ShapeRef shape;
  /// A constant fill arrives as a scalar, so it takes any shape.
  bool fill = false;
};

class Layouts {
 public:
  struct Verdict {
    /// One for each result.
    std::vector<Shape> shapes;
    /// For a slice or a pad, whether the offset along each axis is given at run time. For a
    /// constant, whether it is.
    std::vector<bool> at_run_time;
    /// For a parameter, the places in the history of those of its fixed sizes that change.
    std::map<int64_t, History::Place> unsteady;
    std::unique_ptr<Layouts> body;
  };

  /// `inputs` has an entry for each parameter.
  Layouts(const ir::Graph& graph, const std::vector<Input>& inputs, Judge& judge);

  const Verdict& operator[](int32_t node) const { return verdicts_[node]; }
  const Shape& operator[](ir::Use use) const { return verdicts_[use.node].shapes[use.result]; }

  /// Whether the graph needs rewriting at all.
  bool any_varies() const;
  bool any_is_wasteful() const;

 private:
  class Inference;
  Layouts(const ir::Graph& graph, const std::vector<Shape>& state, Judge& judge);

  std::vector<Verdict> verdicts_;
};

/// Of two layouts of one size, the one that the op works in.
Axis stronger(const Axis& a, const Axis& b);
/// The shape of an input, with names for its sizes that are this graph's own.
Shape adopted(Shape shape, Judge& judge);
/// The same size as one factor, whose padding is all at the end.
Axis compacted(const Axis& axis, Judge& judge);
/// How many leading axes a transform or a matrix routine only repeats itself along.
int64_t batch_rank(const ir::Node& node);

}  // namespace torus::bounds
