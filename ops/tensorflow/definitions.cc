// Saved models hold these signatures. An op may gain an allowed type, or an attribute with a default;
// nothing else about it may change.
#include "tensorflow/definitions.h"

#include <initializer_list>
#include <memory>

#include "common/validation.h"
#include "tensorflow/status.h"

namespace weightsvc::binding {
namespace {

class Shapes {
 public:
  using Shape = std::unique_ptr<TF_ShapeHandle, decltype(&TF_DeleteShapeHandle)>;

  explicit Shapes(TF_ShapeInferenceContext* context) : context_(context) {}

  Shape input_matrix(int index) const {
    Shape input = blank(), matrix = blank();
    call(TF_ShapeInferenceContextGetInput, context_, index, input.get());
    call(TF_ShapeInferenceContextWithRank, context_, input.get(), 2, matrix.get());
    return matrix;
  }

  // The C API shows a shape function neither values nor attributes, so it cannot know an output's
  // width. The Python wrappers add it.
  Shape rows_of_input(int index) const {
    constexpr auto kUnknownExtent = static_cast<size_t>(-1);
    const Shape columns(TF_ShapeInferenceContextVectorFromSize(context_, kUnknownExtent),
                        TF_DeleteShapeHandle);
    Shape rows = blank(), matrix = blank();
    call(TF_ShapeInferenceContextSubshape, context_, input_matrix(index).get(), 0, 1, rows.get());
    call(TF_ShapeInferenceContextConcatenateShapes, context_, rows.get(), columns.get(), matrix.get());
    return matrix;
  }

  void set_output(int index, const Shape& shape) const {
    call(TF_ShapeInferenceContextSetOutput, context_, index, shape.get());
  }

 private:
  static Shape blank() { return {TF_NewShapeHandle(), TF_DeleteShapeHandle}; }

  TF_ShapeInferenceContext* context_;
};

void two_outputs_with_a_row_per_point(const Shapes& shapes) {
  shapes.set_output(0, shapes.rows_of_input(0));
  shapes.set_output(1, shapes.rows_of_input(0));
}

// A gradient op takes the incoming gradient, and then the inputs that it differentiates.
template <int kCount>
void gradients_shaped_like_inputs(const Shapes& shapes) {
  for (int i = 0; i < kCount; ++i) shapes.set_output(i, shapes.input_matrix(1 + i));
}

void gradient_shaped_like_last_input(const Shapes& shapes) { shapes.set_output(0, shapes.input_matrix(3)); }

using Specs = std::initializer_list<const char*>;

template <void (*kInferShapes)(const Shapes&)>
void define(const char* name, Specs attributes, Specs inputs, Specs outputs) {
  TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder(name);
  for (const char* spec : attributes) TF_OpDefinitionBuilderAddAttr(op, spec);
  for (const char* spec : inputs) TF_OpDefinitionBuilderAddInput(op, spec);
  for (const char* spec : outputs) TF_OpDefinitionBuilderAddOutput(op, spec);
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op,
                                                  [](TF_ShapeInferenceContext* context, TF_Status* status) {
                                                    guarded(status, [&] { kInferShapes(Shapes(context)); });
                                                  });
  call(TF_RegisterOpDefinition, op);
}

}  // namespace

void register_definitions() {
  const char* real = "T: {float, double}";
  const char* index = "Tindices: {int32, int64} = DT_INT32";
  const char* mean_and_max = "mean_and_max: bool = true";

  // k and max_radius are inputs so that they may be computed, and because a float attribute has only 32 bits.
  define<two_outputs_with_a_row_per_point>(
      "WeightsvcSelectKnn", {real},
      {"coords: T", "k: int64", "row_splits: int64", "max_radius: double", "direction: int32"},
      {"indices: int32", "distsq: T"});

  define<gradients_shaped_like_inputs<1>>("WeightsvcSelectKnnGrad", {real},
                                          {"grad_distsq: T", "coords: T", "indices: int32"},
                                          {"grad_coords: T"});

  define<two_outputs_with_a_row_per_point>("WeightsvcAccumulateKnn", {real, index, mean_and_max},
                                           {"weights: T", "features: T", "indices: Tindices"},
                                           {"out: T", "max_columns: int32"});

  define<gradients_shaped_like_inputs<2>>(
      "WeightsvcAccumulateKnnGrad", {real, index, mean_and_max},
      {"grad_out: T", "weights: T", "features: T", "indices: Tindices", "max_columns: int32"},
      {"grad_weights: T", "grad_features: T"});
}

void define_hgcalml_op(std::string_view name) {
  if (name == "SelectKnn") {
    define<two_outputs_with_a_row_per_point>(
        "SelectKnn", {"n_neighbours: int", "tf_compatible: bool", "max_radius: float", "mask_mode: int"},
        {"coords: float", "row_splits: int32", "mask: int32"}, {"indices: int32", "distances: float"});
  } else if (name == "SelectKnnGrad") {
    define<gradient_shaped_like_last_input>(
        "SelectKnnGrad", {},
        {"grad_distances: float", "indices: int32", "distances: float", "coordinates: float"},
        {"grad_coords: float"});
  } else if (name == "AccumulateKnn") {
    define<two_outputs_with_a_row_per_point>("AccumulateKnn", {"n_moments: int", "mean_and_max: bool"},
                                             {"distances: float", "features: float", "indices: int32"},
                                             {"out_features: float", "out_max_idxs: int32"});
  } else if (name == "AccumulateKnnGrad") {
    define<gradients_shaped_like_inputs<2>>(
        "AccumulateKnnGrad", {},
        {"grad_from_out_features: float", "distances: float", "features: float", "neigh_indices: int32",
         "max_feat_indices: int32"},
        {"out_grad_distances: float", "out_grad_features: float"});
  } else {
    refuse("HGCalML has no op ", name);
  }
}

}  // namespace weightsvc::binding
