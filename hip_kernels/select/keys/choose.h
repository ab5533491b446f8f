// Finds the one scale at which a segment computes a number of keys. Mirrors
// host_ref/keys/choose.py.
#pragma once
#include "select/keys/count.h"
#include "select/keys/segment.h"

namespace sparge {

constexpr int SEGMENT_THREADS = 1024;

// The keys that a segment expects to compute, as a function of its scale. One workgroup makes it.
class SegmentCurve {
  static constexpr int PARTS = SEGMENT_THREADS * 4 / GRID;

 public:
  Segment segment;
  int visible, of_last_queries;

  DEVICE SegmentCurve(const KeyParams& p, int index) : segment(Segment::at(p, index)) {
    SHARED Float4 parts[PARTS][GRID / 4];
    const int column = thread_index() % (GRID / 4), part = thread_index() / (GRID / 4);
    const Float4* const curves =
        reinterpret_cast<const Float4*>(p.curves + i64(segment.start) * GRID);
    Float4 sum = {};
    UNROLL_8_FOR (int i = part; i < segment.size; i += PARTS) {
      const Float4 x = curves[i * (GRID / 4) + column];
      UNROLL_FOR (int j = 0; j < 4; ++j) sum[j] += x[j];
    }
    parts[part][column] = sum;
    Counts counts = {};
    for (int i = thread_index(); i < segment.size; i += SEGMENT_THREADS) {
      const QBlockSummary x = p.summaries[segment.start + i];
      counts = counts + Counts{x.visible, x.visible * x.is_last};
    }
    counts = reduce_over_group<Sum, SEGMENT_THREADS>(counts);
    visible = counts.visible, of_last_queries = counts.last;
    if (const u32 i = thread_index(); i < GRID) {
      float total = 0;
      UNROLL_FOR (int j = 0; j < PARTS; ++j) total += parts[j][i / 4][i % 4];
      keys()[i] = total;
    }
    group_barrier();
  }

  DEVICE float least_keys() const { return keys()[0]; }

  DEVICE float scale_for(float wanted) const {
    int i = 0;
    UNROLL_FOR (int step = GRID / 2; step; step /= 2) i += keys()[i + step] <= wanted ? step : 0;
    if (i == GRID - 1) return grid_scale(i);
    // The curve is concave, so between two scales it lies below the previous chord.
    const float width = grid_scale(i + 1) - grid_scale(i);
    const float by_previous =
        (keys()[i] - keys()[max(i - 1, 0)]) * width / (grid_scale(i) - grid_scale(max(i - 1, 0)));
    const float fraction =
        fclamp((wanted - keys()[i]) / fmax(keys()[i + 1] - keys()[i], by_previous), 0, 1);
    return grid_scale(i) + fraction * width;
  }

  // Every thread must call this, with the same number.
  DEVICE void write_draws(const KeyParams& p, float wanted) const {
    const float scale = scale_for(wanted);
    for (int i = segment.start + thread_index(); i < segment.start + segment.size;
         i += SEGMENT_THREADS)
      p.draws[i] = wanted >= visible ? Draw{infinity(), 0} : p.summaries[i].draw(scale);
  }

 private:
  struct Counts {
    int visible, last;

    DEVICE Counts operator+(const Counts& x) const { return {visible + x.visible, last + x.last}; }
  };

  DEVICE static float* keys() {
    SHARED float at_scale[GRID];
    return at_scale;
  }
};

// Budget. It aims three standard deviations of the draw below the density.
DEVICE void spend_budget(const KeyParams& p) {
  const SegmentCurve curve(p, group_index());
  const float density = p.goal, visible = curve.visible, last = curve.of_last_queries;
  const float budget =
      density * visible + (last > density * visible / 2 ? (1 - density) * last : 0);
  const float variance = min(budget, visible / (4 * RUN));
  curve.write_draws(p, density == 1 ? visible : budget - 3 * sqrt(variance));
}

}  // namespace sparge
