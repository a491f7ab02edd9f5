// Farthest-point sampling in a kd-tree. Each node knows its point that is farthest from all picks. A new pick
// changes nothing below a node whose box lies at least that far away, so it visits only a few leaves.
#include "runtime/cpu/distances.h"
#include "sample_farthest/cpu.h"

namespace weightsvc::cpu {
namespace WEIGHTSVC_LEVEL {
namespace {

// kDims is 0 where the number of dimensions is known only at run time.
template <typename T, int kDims>
class Sampler : Sampling<T> {
 public:
  explicit Sampler(const Sampling<T>& sampling) : Sampling<T>(sampling) {
    // An unused slot is nearer than any point can be, so it is never picked.
    for (int64_t slot = 0; slot < int64_t{tree.root.leaves} * kLeafSize; ++slot) {
      distsq[slot] = slot < tree.size ? kInfinity<T> : -1;
    }
    for (int64_t node = 0; node < 2 * int64_t{tree.root.leaves} - 1; ++node) {
      remotest[node] = {kInfinity<T>, tree.nodes[node].lowest_id};
    }
  }

  // Notes a pick, and returns the next.
  int64_t pick_after(int64_t row) {
    for (int64_t axis = 0; axis < dims(); ++axis) pick[axis * kLeafSize] = coords[row * dims() + axis];
    update(tree.root);
    return remotest[tree.root.node].id;
  }

 private:
  using Sampling<T>::coords, Sampling<T>::distsq, Sampling<T>::pick, Sampling<T>::remotest, Sampling<T>::tree;

  int64_t dims() const { return kDims ? kDims : tree.dims; }

  void update(Subtree subtree) {
    if (subtree.leaves == 1) return update_leaf(subtree);
    const Subtree left = left_child(subtree), right = right_child(subtree);
    if (may_change(left.node)) update(left);
    if (may_change(right.node)) update(right);
    const Remote<T> a = remotest[left.node], b = remotest[right.node];
    const bool left_wins = (a.distsq > b.distsq) | ((a.distsq == b.distsq) & (a.id < b.id));
    remotest[subtree.node] = remotest[left_wins ? left.node : right.node];
  }

  // The sum is that of distances.h, for one point.
  bool may_change(int64_t node) const {
    const T* box = tree.boxes + node * dims() * 2;
    T to_box = 0;
    for (int64_t axis = 0; axis < dims(); ++axis) {
      const T position = pick[axis * kLeafSize];
      const T gap = min(max(position, box[2 * axis]), box[2 * axis + 1]) - position;
      to_box += gap * gap;
    }
    return to_box < remotest[node].distsq;
  }

  void update_leaf(Subtree leaf) {
    const int64_t first_slot = int64_t{leaf.first_leaf} * kLeafSize;
    T* nearest = distsq + first_slot;
    Vector<T> highest = broadcast(T{-1});
    for (int first = 0; first < kLeafSize; first += kGroupSlots<T>) {
      Vector<T> to_pick[kGroup<T>];
      distsq_to_point(tree.points + first_slot * dims() + first, pick, dims(), to_pick);
      for (int i = 0; i < kGroup<T>; ++i) {
        const Vector<T> lowered = min(to_pick[i], load(nearest + first + i * kLanes<T>));
        store(nearest + first + i * kLanes<T>, lowered);
        highest = max(lowered, highest);
      }
    }
    const T farthest = highest_lane<T>(highest);
    LeafMask tied = 0;
    for (int slot = 0; slot < kLeafSize; slot += kLanes<T>) {
      tied |= less_equal(broadcast(farthest), load(nearest + slot)) << slot;
    }
    // Ids rise within a leaf, so the first of the tied slots has the lowest.
    remotest[leaf.node] = {farthest, static_cast<int32_t>(tree.ids[first_slot + lowest_bit(tied)])};
  }
};

template <typename T>
void sample(const Sampling<T>& sampling, int64_t* picks, int64_t count) {
  with_dims<T>(sampling.tree.dims, [&](auto dims) {
    Sampler<T, dims.kDims> sampler(sampling);
    for (int64_t i = 1; i < count; ++i) picks[i] = sampler.pick_after(picks[i - 1]);
  });
}

}  // namespace
}  // namespace WEIGHTSVC_LEVEL

template <typename T>
template <Level>
SamplingLoops<T> SamplingLoops<T>::at() {
  return {WEIGHTSVC_LEVEL::sample<T>};
}

template SamplingLoops<float> SamplingLoops<float>::at<Level::WEIGHTSVC_LEVEL>();
template SamplingLoops<double> SamplingLoops<double>::at<Level::WEIGHTSVC_LEVEL>();

}  // namespace weightsvc::cpu
