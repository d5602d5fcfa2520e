/* The calls of a cube core. A fractal is 16 rows of one block, and in L0C 16 rows of 16 floats. */
#include <cstring>

#include "machine.h"

namespace simulator {
namespace {

constexpr int64_t SIDE = 16;
constexpr int64_t FRACTAL = SIDE * BLOCK;
constexpr int64_t RESULT_FRACTAL = SIDE * SIDE * sizeof(float);

/* An operand as plain rows along the depth, given how many fractals apart its strips lie in both directions. */
std::vector<float> unpacked(const uint8_t* memory, Type type, int64_t rows, int64_t depth, int64_t across,
                            int64_t along) {
    const int64_t width = BLOCK / bytes_of(type);
    std::vector<float> values(rows * depth);
    for (int64_t row = 0; row < rows; ++row) {
        for (int64_t k = 0; k < depth; ++k) {
            const int64_t fractal = row / SIDE * across + k / width * along;
            values[row * depth + k] = load(memory, type, (fractal * SIDE + row % SIDE) * width + k % width);
        }
    }
    return values;
}

}  // namespace

void copy_matrix(Local target, Global source, Matrix matrix) {
    start_call(Pipe::MTE2, false);
    require(matrix.matrices == 1 && matrix.rows <= 16384 && matrix.stride >= 1 && matrix.row_step >= 1 &&
                matrix.strip_step >= 1 && matrix.strip_step <= 16384,
            "Nd2NzParams must be in range");
    const int64_t element = bytes_of(source.type), bytes = matrix.columns * element;
    for (int64_t row = 0; row < matrix.rows; ++row) {
        const uint8_t* from = touch(source, row * matrix.stride * element, bytes, Access::read);
        for (int64_t strip = 0; strip * BLOCK < bytes; ++strip) {
            const int64_t block = strip * matrix.strip_step + row * matrix.row_step;
            uint8_t* to = touch(target, Memory::l1, block * BLOCK, BLOCK, Access::write);
            std::memset(to, 0, BLOCK);
            std::memcpy(to, from + strip * BLOCK, std::min(BLOCK, bytes - strip * BLOCK));
        }
    }
}

void load_fractals(Local target, Local source, Fractals fractals) {
    start_call(Pipe::MTE1, false);
    require(!fractals.transposes || source.type == Type::f16, "LoadData transposes only 16-bit elements");
    const Memory memory = target.slot && target.slot->memory == Memory::l0a ? Memory::l0a : Memory::l0b;
    for (int64_t n = 0; n < fractals.count; ++n) {
        const int64_t start = (fractals.first + n * fractals.stride) * FRACTAL;
        const uint8_t* from = touch(source, Memory::l1, start, FRACTAL, Access::read);
        uint8_t* to = touch(target, memory, n * (1 + fractals.gap) * FRACTAL, FRACTAL, Access::write, FRACTAL);
        std::memcpy(to, from, FRACTAL);
        for (int64_t at = 0; fractals.transposes && at < SIDE * SIDE; ++at) {
            std::memcpy(to + 2 * at, from + 2 * (at % SIDE * SIDE + at / SIDE), 2);
        }
    }
}

/* The left operand's fractals lie by rows, the right one's by slices of the depth, and the result's by columns. */
void multiply(Local result, Local left, Local right, Product product) {
    start_call(Pipe::M, false);
    const auto [m, n, k, starts] = product;
    require(m <= 4095 && n <= 4095 && k <= 4095, "Mmad takes sizes up to 4095");
    require(m != 1, "Mmad with one row does not read fractals");
    if (m == 0 || n == 0 || k == 0) return;
    const int64_t tall = ceil_div(m, SIDE), wide = ceil_div(n, SIDE), deep = ceil_div(k * bytes_of(left.type), BLOCK);
    const uint8_t* l0a = touch(left, Memory::l0a, 0, tall * deep * FRACTAL, Access::read, FRACTAL);
    const uint8_t* l0b = touch(right, Memory::l0b, 0, wide * deep * FRACTAL, Access::read, FRACTAL);
    const std::vector<float> a = unpacked(l0a, left.type, m, k, deep, 1), b = unpacked(l0b, right.type, n, k, 1, wide);
    uint8_t* l0c = touch(result, Memory::l0c, 0, tall * wide * RESULT_FRACTAL, Access::write, RESULT_FRACTAL);
    for (int64_t row = 0; row < m; ++row) {
        for (int64_t column = 0; column < n; ++column) {
            float& total = reinterpret_cast<float*>(l0c)[(column / SIDE * tall * SIDE + row) * SIDE + column % SIDE];
            float sum = 0;
            for (int64_t term = 0; term < k; ++term) sum += a[row * k + term] * b[column * k + term];
            total = starts ? sum : total + sum;
        }
    }
}

void copy_result(Global target, Local source, Result result) {
    start_call(Pipe::FIX, false);
    require(result.columns % SIDE == 0 && result.columns <= 4095 && result.rows <= 8192 && result.stride != 0,
            "Fixpipe takes whole fractals' worth of columns, and sizes in range");
    constexpr int64_t run = SIDE * sizeof(float);
    for (int64_t row = 0; row < result.rows; ++row) {
        for (int64_t strip = 0; strip < result.columns / SIDE; ++strip) {
            const uint8_t* from =
                touch(source, Memory::l0c, (strip * result.strip_rows + row) * run, run, Access::read, run);
            std::memcpy(touch(target, row * result.stride * sizeof(float) + strip * run, run, Access::write), from,
                        run);
        }
    }
}

}  // namespace simulator
