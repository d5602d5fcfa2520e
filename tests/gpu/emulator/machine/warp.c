/* The instructions that a warp executes together. In the matrices' fragments, lane 4 g + t is member t of group g. */
#include "machine.h"

void shuffle(const Instruction *instruction, Lanes lanes) {
    const int32_t *operands = instruction->operands;
    u32 values[LANES];
    memcpy(values, narrow(operands[2]), sizeof values);
    FOR_LANES(lane, lanes) {
        s32 own = lane, step = narrow(operands[3])[lane] & 31, bounds = narrow(operands[4])[lane];
        s32 segment = bounds >> 8 & 31, first = own & segment, limit = first | (bounds & 31 & ~segment);
        Shuffle mode = instruction->mode;
        s32 other = mode == UP          ? own - step
                    : mode == DOWN      ? own + step
                    : mode == BUTTERFLY ? own ^ step
                                        : first | (step & ~segment);
        bool is_in_range = mode == UP ? other >= limit : other <= limit;
        if (!is_in_range) other = own;
        /* What comes from a lane that takes no part is undefined. */
        Lanes members = lanes & narrow(instruction->address)[lane];
        narrow(operands[0])[lane] = members >> other & 1 ? values[other] : UINT32_MAX;
        narrow(operands[1])[lane] = is_in_range;
    }
}

void vote(const Instruction *instruction, Lanes lanes) {
    Lanes in_favour = lanes_where(narrow(instruction->operands[1]));
    FOR_LANES(lane, lanes) {
        Lanes members = lanes & narrow(instruction->address)[lane], ayes = in_favour & members;
        u32 outcomes[] = {
            [ALL] = ayes == members, [ANY] = ayes != 0, [UNIFORM] = !ayes || ayes == members, [BALLOT] = ayes};
        narrow(instruction->operands[0])[lane] = outcomes[instruction->mode];
    }
}

/* Each eight lanes give the rows of one 8 x 8 matrix. Member t of group g gets elements 2 t and 2 t + 1 of row g. */
void load_matrix(const Instruction *instruction) {
    enum { ROW_BYTES = 16 };
    u64 addresses[LANES];
    char *rows[LANES];
    Lanes givers = (Lanes)low_bits(8 * instruction->count);
    addresses_of(instruction, addresses);
    if (instruction->space == GENERIC) EVERY_LANE addresses[lane] -= (u64)SHARED << WINDOW_SHIFT;
    /* Turing wants a valid address from the other lanes too. */
    locate(SHARED, emulator_settings.capability < 80 ? ALL_LANES : givers, addresses, ROW_BYTES, rows);
    count_bank_conflicts(givers, addresses, ROW_BYTES);
    check_shared(READ_BY_WARP, givers, addresses, ROW_BYTES);
    for (int matrix = 0; matrix < instruction->count; matrix++) {
        u16 *elements = (u16 *)narrow(instruction->operands[matrix]);
        for (int row = 0; row < 8; row++) {
            const u16 *source = (const u16 *)rows[8 * matrix + row];
            if (!instruction->mode) memcpy(elements + 8 * row, source, ROW_BYTES);
            else for (int column = 0; column < 8; column++) elements[8 * column + row] = source[column];
        }
    }
}

/* A register of either factor holds 8 rows of A, or 8 columns of B, one to a group. The members of a group have
 * consecutive terms, 16 bytes in all. The registers of A go through the rows first, and then through the terms.
 * A register of the sums holds 8 rows too, and of each the even columns or the odd, one to a member. */
enum { MOST_TERMS = 32 };
typedef f32 Row __attribute__((vector_size(8 * sizeof(f32))));

/* Floats hold these bytes exactly, and also any sum of 32 of their products. */
static void unpack(Factor type, const u32 *cells, f32 *restrict elements) {
    if (type == F16) for (int i = 0; i < 2 * LANES; i++) elements[i] = as_f16(((const u16 *)cells)[i]);
    else if (type == BF16) for (int i = 0; i < 2 * LANES; i++) elements[i] = as_bf16(((const u16 *)cells)[i]);
    else if (type == S8) for (int i = 0; i < 4 * LANES; i++) elements[i] = ((const s8 *)cells)[i];
    else for (int i = 0; i < 4 * LANES; i++) elements[i] = ((const u8 *)cells)[i];
}

static u32 add_integer(u32 cell, f32 products, bool saturates) {
    s64 sum = (s64)as_s32(cell) + (s32)products;
    return (u32)(!saturates ? sum : sum < INT32_MIN ? INT32_MIN : sum > INT32_MAX ? INT32_MAX : sum);
}

void multiply_matrices(const Instruction *instruction) {
    Factor left = instruction->variant / FACTORS, right = instruction->variant % FACTORS;
    bool is_integer = left >= S8;
    int terms_of_register = is_integer ? 16 : 8;
    int bands = instruction->size / 8, slices = instruction->count / terms_of_register;
    const int32_t *d = instruction->operands, *a = d + 2 * bands, *b = a + bands * slices, *c = b + slices;
    f32 elements[4 * LANES];

    Row columns[MOST_TERMS];
    for (int slice = 0; slice < slices; slice++) {
        unpack(right, narrow(b[slice]), elements);
        for (int term = 0; term < terms_of_register; term++)
            for (int column = 0; column < 8; column++)
                columns[slice * terms_of_register + term][column] = elements[column * terms_of_register + term];
    }
    u32 results[4][LANES];
    for (int band = 0; band < bands; band++) {
        Row sums[8] = {0};
        for (int slice = 0; slice < slices; slice++) {
            unpack(left, narrow(a[slice * bands + band]), elements);
            for (int term = 0; term < terms_of_register; term++)
                for (int row = 0; row < 8; row++)
                    sums[row] += elements[row * terms_of_register + term] * columns[slice * terms_of_register + term];
        }
        f32 products[2 * LANES];
        memcpy(products, sums, sizeof products);
        for (int odd = 0; odd < 2; odd++) {
            const u32 *before = narrow(c[2 * band + odd]);
            u32 *after = results[2 * band + odd];
            if (is_integer)
                EVERY_LANE after[lane] = add_integer(before[lane], products[2 * lane + odd], instruction->mode);
            else EVERY_LANE after[lane] = of_f32(as_f32(before[lane]) + products[2 * lane + odd]);
        }
    }
    for (int number = 0; number < 2 * bands; number++) memcpy(narrow(d[number]), results[number], sizeof *results);
    machine.statistics->mma_products += instruction->size * 8 * instruction->count;
}
