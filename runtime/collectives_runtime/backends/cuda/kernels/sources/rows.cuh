// An epilogue at one packet of its total, from the macros that epilogue_source.py makes of it.
#pragma once
#include "row_reductions.cuh"

inline bool is_whole(const EpilogueArrays& arrays) {
  bool whole = ROWS_ARE_WHOLE;
#define CHECK_INPUT(k, ...) whole &= Operand<__VA_ARGS__>::is_whole(arrays.inputs[k]);
#define CHECK_RESULT(k, ...) whole &= Operand<__VA_ARGS__>::is_whole(arrays.outputs[k]);
  FOR_EACH_INPUT(CHECK_INPUT) FOR_EACH_RESULT(CHECK_RESULT)
  return whole;
}

// A row's reductions, as far as they are known.
struct Reduced {
#define DECLARE_REDUCED(k, T, ...) T value##k;
  FOR_EACH_REDUCTION(DECLARE_REDUCED)
};

// What two neighbours give to each reduction, and to each result.
struct Outcome {
#define DECLARE_TERM(k, T, ...) Pair<T> term##k;
#define DECLARE_RESULT(k, T, ...) Pair<T> result##k;
  FOR_EACH_REDUCTION(DECLARE_TERM) FOR_EACH_RESULT(DECLARE_RESULT)
};

#define DEFINE_REDUCTION(k, T, COMBINE, NEUTRAL)                            \
  struct Reduction##k {                                                     \
    using Type = T;                                                         \
    static T neutral() { return bit_cast<T>(NEUTRAL); }                     \
    static T combine(T a, T b) { return COMBINE(a, b); }                    \
    static Pair<T> term(const Outcome& outcome) { return outcome.term##k; } \
    static T& within(Reduced& reduced) { return reduced.value##k; }         \
  };
FOR_EACH_REDUCTION(DEFINE_REDUCTION)

// In order, until a visit fails.
template <class Visit>
__forceinline__ bool for_each_reduction(Visit visit) {
#define VISIT_REDUCTION(k, ...) &&visit(Reduction##k{})
  return true FOR_EACH_REDUCTION(VISIT_REDUCTION);
}

// The epilogue at one place. `input0` is the total.
struct Stretch {
  Place place;
  Reduced reduced;
#define DECLARE_INPUT(k, ...) Operand<__VA_ARGS__> input##k;
  FOR_EACH_INPUT(DECLARE_INPUT)

  // The inputs from number FIRST on. What does not vary by row may come from a stretch `above`.
  template <bool WHOLE, bool ONCE, u32 FIRST>
  void read(const EpilogueArrays& arrays, const Stretch* above = nullptr) {
#define READ_INPUT(k, T, BY_ROW, BY_COLUMN)               \
  if (above && !BY_ROW) input##k = above->input##k;       \
  else if (k >= FIRST) input##k.template read<WHOLE, ONCE>(arrays.inputs[k], place);
    FOR_EACH_INPUT(READ_INPUT)
  }

  // Each caller wants a part of this, and the compiler drops the rest.
  __forceinline__ Outcome evaluate(u32 pair) const {
    Outcome outcome;
    EVALUATE
    return outcome;
  }

  // Over this stretch, and its neighbours in the warp that are among the row's THREADS.
  template <class R, u32 THREADS>
  auto reduce() const {
    typename R::Type terms[LANES];
    FOR_EACH(lane, LANES) {
      terms[lane] = lane < place.lanes() ? R::term(evaluate(lane / 2))[lane % 2] : R::neutral();
    }
    return reduce_warp<R, THREADS>(reduce_tree<R>(terms));
  }

  // The results that follow a reduction, or those that need none.
  template <bool WHOLE, bool ONCE, bool LATE>
  void write(const EpilogueArrays& arrays) const {
#define WRITE_RESULT(k, ...)                                                 \
  if (LATE == (LATE_RESULTS >> k & 1)) {                                     \
    Operand<__VA_ARGS__> result = {};                                        \
    FOR_EACH(pair, LANES / 2) result.set(pair, evaluate(pair).result##k);    \
    result.template write<WHOLE, ONCE>(arrays.outputs[k], place);            \
  }
    FOR_EACH_RESULT(WRITE_RESULT)
  }
};
