/* Products of matrices, in which CUTLASS alone decides what each lane loads, multiplies and stores. */
#include <cutlass/gemm/warp/default_mma_tensor_op.h>

using namespace cutlass;
using gemm::GemmShape;

constexpr int M = 64, N = 64, K = 64;

/* c += a b, by one warp, through shared memory in CUTLASS's swizzled layouts. All three are in rows. */
template <class Instruction, class A, class LayoutA, class B, class LayoutB, class C, class Adding>
__device__ void multiply(const A *a, const B *b, C *c) {
    using Mma = typename gemm::warp::DefaultMmaTensorOp<GemmShape<M, N, K>, Instruction, A, LayoutA, B, LayoutB, C,
                                                        layout::RowMajor, Adding>::Type;
    __shared__ __align__(16) char shared_a[M * K * sizeof(A)], shared_b[K * N * sizeof(B)];
    TensorRef<A, LayoutA> left((A *)shared_a, LayoutA::packed({M, K}));
    TensorRef<B, LayoutB> right((B *)shared_b, LayoutB::packed({K, N}));
#pragma unroll 1
    for (int i = threadIdx.x; i < M * K; i += 32) left.at({i / K, i % K}) = a[i];
#pragma unroll 1
    for (int i = threadIdx.x; i < K * N; i += 32) right.at({i / N, i % N}) = b[i];
    __syncthreads();

    typename Mma::IteratorA rows(left, threadIdx.x);
    typename Mma::IteratorB columns(right, threadIdx.x);
    typename Mma::IteratorC sums({c, layout::RowMajor(N)}, threadIdx.x);
    typename Mma::FragmentA of_rows;
    typename Mma::FragmentB of_columns;
    typename Mma::FragmentC totals;
    sums.load(totals);
#pragma unroll 1
    for (int k = 0; k < K; k += Instruction::kK, ++rows, ++columns) {
        rows.load(of_rows), columns.load(of_columns);
        Mma()(totals, of_rows, of_columns, totals);
    }
    sums.store(totals);
}

#define PRODUCT(name, m, n, k, A, LayoutA, B, LayoutB, C, Adding)                                                      \
    extern "C" __global__ void name(const A *a, const B *b, C *c) {                                                    \
        multiply<GemmShape<m, n, k>, A, LayoutA, B, LayoutB, C, arch::Adding>(a, b, c);                                \
    }

/* A crosswise layout is loaded as it is, and a congruous one transposed. */
template <int bits> using Rows = layout::RowMajorTensorOpMultiplicandCrosswise<bits, K>;
template <int bits> using Columns = layout::ColumnMajorTensorOpMultiplicandCrosswise<bits, K>;
using TransposedRows = layout::ColumnMajorTensorOpMultiplicandCongruous<16, 64>;
using TransposedColumns = layout::RowMajorTensorOpMultiplicandCongruous<16, 64>;

PRODUCT(halves, 16, 8, 16, half_t, Rows<16>, half_t, TransposedColumns, float, OpMultiplyAdd)
PRODUCT(halves_of_turing, 16, 8, 8, half_t, TransposedRows, half_t, Columns<16>, float, OpMultiplyAdd)
PRODUCT(bytes, 16, 8, 32, uint8_t, Rows<8>, int8_t, Columns<8>, int, OpMultiplyAddSaturate)
PRODUCT(bytes_of_turing, 8, 8, 16, uint8_t, Rows<8>, int8_t, Columns<8>, int, OpMultiplyAddSaturate)
