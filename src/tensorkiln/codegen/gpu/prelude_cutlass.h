/* A block's tile of a product or a convolution, by CUTLASS. schedules/gpu/cutlass.py writes the kernels around it.
 *
 * CUTLASS's iterators and main loop make the sums, and its epilogue passes them through shared memory, so that the
 * threads of a warp hold neighbouring columns. There it would apply an operator from its menu, and store. Here it leaves
 * them in registers, for the kernel's own formula. Each thread makes the iterators' Params, so the host needs no C++.
 *
 * It comes before the usual prelude, whose macros would rename CUTLASS's types.
 */
#include <cutlass/cutlass.h>

#include <cutlass/arch/mma.h>

/* Kernels are compiled without contraction, under which CUTLASS's `a * b + c` would be two instructions. */
namespace cutlass::arch {
template <>
struct Mma<gemm::GemmShape<1, 1, 1>, 1, float, layout::ColumnMajor, float, layout::RowMajor, float, layout::RowMajor,
           OpMultiplyAdd> {
  using Shape = gemm::GemmShape<1, 1, 1>;
  using Operator = OpMultiplyAdd;
  using ElementC = float;
  using One = Array<float, 1>;
  CUTLASS_DEVICE void operator()(One &d, const One &a, const One &b, const One &c) { d[0] = fmaf(a[0], b[0], c[0]); }
};
}  // namespace cutlass::arch

#include <cutlass/gemm/threadblock/default_mma.h>

#include <cutlass/conv/threadblock/conv2d_fprop_activation_tile_access_iterator_optimized.h>
#include <cutlass/conv/threadblock/conv2d_fprop_filter_tile_access_iterator_optimized.h>
#include <cutlass/conv/threadblock/conv2d_tile_iterator.h>
#include <cutlass/conv/threadblock/implicit_gemm_multistage.h>
#include <cutlass/conv/threadblock/implicit_gemm_pipelined.h>
#include <cutlass/epilogue/threadblock/default_epilogue_simt.h>
#include <cutlass/epilogue/threadblock/default_epilogue_tensor_op.h>

namespace tk_cutlass {
using namespace cutlass;
using gemm::GemmShape;
using layout::ColumnMajor;
using layout::RowMajor;
template <bool condition, class A, class B> using Either = typename platform::conditional<condition, A, B>::type;

constexpr bool kHasAsyncCopies = __CUDA_ARCH__ >= 800;

/* An output operator that leaves the sums as they are. */
template <int lanes> struct Unchanged {
  using ElementOutput = float;
  static constexpr int kCount = lanes;
  CUTLASS_DEVICE Array<float, lanes> operator()(const Array<float, lanes> &sums) const { return sums; }
};

/* An output iterator that appends each vector to a thread's registers, and its row and its column to others. */
template <class ThreadMap> struct Collector : epilogue::threadblock::PredicatedTileIterator<ThreadMap, float> {
  using Base = epilogue::threadblock::PredicatedTileIterator<ThreadMap, float>;
  static constexpr int kVectors = Base::Fragment::kElements / Base::kElementsPerAccess;
  float *sums;
  int *places;

  CUTLASS_DEVICE Collector(float *sums, int *places, MatrixCoord corner)
      : Base(typename Base::Params(RowMajor(0)), nullptr, {}, threadIdx.x, corner), sums(sums), places(places) {}

  CUTLASS_DEVICE void store(const typename Base::Fragment &fragment) {
    CUTLASS_PRAGMA_UNROLL
    for (int n = 0; n < Base::Fragment::kElements; n++) *sums++ = fragment[n];
    CUTLASS_PRAGMA_UNROLL
    for (int n = 0; n < kVectors; n++) {
      const MatrixCoord place = this->thread_start() + ThreadMap::iteration_offset(n);
      *places++ = place.row(), *places++ = place.column() / Base::kElementsPerAccess;
    }
  }
};

/* Operands have `bits`, and are loaded `alignment` at a time. Sums come in vectors of `lanes`. */
template <int bits, int alignment, int lanes, int rows, int columns, int depth, int warp_rows, int warp_columns,
          int stages, int shared_bytes>
struct Block {
  static constexpr bool kIsHalf = bits == 16;
  static constexpr int kStages = kHasAsyncCopies ? stages : 2;
  using Element = Either<kIsHalf, half_t, float>;
  /* Tensor cores would round float32 to TF32. */
  using Unit = Either<kIsHalf, arch::OpClassTensorOp, arch::OpClassSimt>;
  using Instruction = Either<kIsHalf, GemmShape<16, 8, kHasAsyncCopies ? 16 : 8>, GemmShape<1, 1, 1>>;
  using Tile = GemmShape<rows, columns, depth>;

  template <class Left, class Right>
  using Default = gemm::threadblock::DefaultMma<
      Element, Left, alignment, Element, Right, alignment, float, RowMajor, Unit,
      Either<kHasAsyncCopies, arch::Sm80, arch::Sm75>, Tile, GemmShape<warp_rows, warp_columns, depth>, Instruction,
      kStages, arch::OpMultiplyAdd>;

  /* Each stride is from one line to the next if the operand is depth-major, and else from one term to the next. */
  template <bool left_is_depth_major, bool right_is_depth_major>
  CUTLASS_DEVICE static void product(float *sums, int *places, void *shared, const void *left, const void *right,
                                     int row, int column, int terms, int height, int width, int left_stride,
                                     int right_stride) {
    using Left = Either<left_is_depth_major, RowMajor, ColumnMajor>;
    using Right = Either<right_is_depth_major, ColumnMajor, RowMajor>;
    using Mma = typename Default<Left, Right>::ThreadblockMma;
    const typename Mma::IteratorA::Params of_left{Left(left_stride)};
    const typename Mma::IteratorB::Params of_right{Right(right_stride)};
    multiply<Mma>({of_left, (Element *)left, {height, terms}, (int)threadIdx.x, {row, 0}},
                  {of_right, (Element *)right, {terms, width}, (int)threadIdx.x, {0, column}},
                  (terms + depth - 1) / depth, sums, places, shared, {row, column});
  }

  /* An implicit GEMM. In both operands the channels lie side by side, and a filter's taps are evenly spaced. */
  CUTLASS_DEVICE static void convolution(float *sums, int *places, void *shared, const void *image, const void *filters,
                                         int row, int column, int channels, int outputs, int images, int height,
                                         int width, int result_height, int result_width, int window_height,
                                         int window_width, int top, int left, int step_down, int step_across,
                                         int dilation_down, int dilation_across, int image_stride, int line_stride,
                                         int pixel_stride, int filter_stride, int tap_stride) {
    using namespace conv::threadblock;
    using Core = typename Default<RowMajor, ColumnMajor>::MmaCore;
    using Access = AlignedArray<Element, alignment>;
    using Pixels = Conv2dFpropActivationTileAccessIteratorOptimized<MatrixShape<rows, depth>, Element, layout::TensorNHWC,
                                                                    typename Core::IteratorThreadMapA, Access>;
    using Taps = Conv2dFpropFilterTileAccessIteratorOptimized<MatrixShape<depth, columns>, Element, layout::TensorNHWC,
                                                              typename Core::IteratorThreadMapB, Access>;
#if __CUDA_ARCH__ >= 800
    constexpr auto cache = sizeof(Access) == 16 ? arch::CacheOperation::Global : arch::CacheOperation::Always;
    using Mma = ImplicitGemmMultistage<Tile, Pixels, typename Core::SmemIteratorA, arch::CacheOperation::Always, Taps,
                                       typename Core::SmemIteratorB, cache, typename Core::MmaPolicy, kStages>;
#else
    using Mma = ImplicitGemmPipelined<Tile, TileIterator<Pixels>, typename Core::SmemIteratorA, TileIterator<Taps>,
                                      typename Core::SmemIteratorB, float, RowMajor, typename Core::MmaPolicy>;
#endif
    const conv::Conv2dProblemSize size(images, height, width, channels, outputs, window_height, window_width,
                                       result_height, result_width, top, left, step_down, step_across, dilation_down,
                                       dilation_across, conv::Mode::kCrossCorrelation);
    const auto of_image = Pixels::getParams(size, {pixel_stride, line_stride, image_stride});
    const typename Taps::Params of_filters(size, {tap_stride, window_width * tap_stride, filter_stride});
    multiply<Mma>({of_image, size, (const Element *)image, (int)threadIdx.x, {row, 0}},
                  {of_filters, size, (const Element *)filters, (int)threadIdx.x, {0, column}},
                  window_height * window_width * ((channels + depth - 1) / depth), sums, places, shared, {row, column});
  }

  template <class Warp> CUTLASS_DEVICE static auto default_epilogue() {
    using namespace epilogue::threadblock;
    if constexpr (kIsHalf) return DefaultEpilogueTensorOp<Tile, Warp, 1, Unchanged<lanes>, lanes>();
    else return DefaultEpilogueSimt<Tile, Warp, Unchanged<lanes>, lanes>();
  }

  template <class Mma>
  CUTLASS_DEVICE static void multiply(typename Mma::IteratorA left, typename Mma::IteratorB right, int steps,
                                      float *sums, int *places, void *shared, MatrixCoord corner) {
    using Parts = decltype(default_epilogue<typename Mma::Operator>());
    using Output = Collector<typename Parts::OutputTileThreadMap>;
    using Epilogue = epilogue::threadblock::Epilogue<
        Tile, typename Mma::Operator, 1, Output, typename Parts::AccumulatorFragmentIterator,
        typename Parts::WarpTileIterator, typename Parts::SharedLoadIterator, Unchanged<lanes>, typename Parts::Padding>;
    static_assert(sizeof(typename Mma::SharedStorage) <= shared_bytes, "the tiles need more shared memory");
    static_assert(sizeof(typename Epilogue::SharedStorage) <= shared_bytes, "the epilogue needs more shared memory");
    static_assert(Output::kIterations * Output::Fragment::kElements * 32 == warp_rows * warp_columns,
                  "each thread must get an equal share of the sums");

    const int thread = threadIdx.x, warp = canonical_warp_idx_sync(), lane = thread % 32;
    typename Mma::FragmentC totals;
    totals.clear();
    /* With no terms, the main loop would still load its second tiles. */
    if (steps > 0) Mma(*(typename Mma::SharedStorage *)shared, thread, warp, lane)(steps, totals, left, right, totals);
    Epilogue(*(typename Epilogue::SharedStorage *)shared, thread, warp, lane)({}, Output(sums, places, corner), totals);
  }
};
}  // namespace tk_cutlass

#undef INT64_MIN /* The usual prelude has its own. */

/* The first ten arguments are those of the template Block. */
#define TK_CUTLASS_PRODUCT(a, b, c, d, e, f, g, h, i, j, left, right, ...)                                             \
  tk_cutlass::Block<a, b, c, d, e, f, g, h, i, j>::product<left, right>(__VA_ARGS__)
#define TK_CUTLASS_CONVOLUTION(a, b, c, d, e, f, g, h, i, j, ...)                                                      \
  tk_cutlass::Block<a, b, c, d, e, f, g, h, i, j>::convolution(__VA_ARGS__)

