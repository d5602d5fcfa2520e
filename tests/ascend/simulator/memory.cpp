/* Bounds, alignment and races, in local and in global memory. All that is fresh holds NaN. */
#include <cstring>
#include <map>

#include "machine.h"

namespace simulator {
namespace {

constexpr uint8_t NAN_BYTE = 0xFF; /* In both widths. */
constexpr int64_t GRAIN = 2;
constexpr int MANY = -1;

struct Visits {
    uint32_t written = 0, read = 0; /* The last round of each. */
    int reader = 0;
};

struct Allocation {
    std::vector<uint8_t> bytes;
    std::vector<Visits> grains;
};

std::map<const uint8_t*, Allocation> allocations;

const char* race(int earlier, int later) {
    if (earlier != later) {
        return later == static_cast<int>(Pipe::S) ? "a scalar read needs a flag after the write"
                                                  : "two pipes need a queue or a flag between them";
    }
    return later == static_cast<int>(Pipe::V)   ? "dependent vector calls need a barrier between them"
           : later == static_cast<int>(Pipe::M) ? "products into one result need a barrier between them"
                                                : "copies to one place need a barrier between them";
}

void check_order(History& block, Access access) {
    const int pipe = static_cast<int>(core().pipe);
    const uint32_t now = core().issued[pipe];
    const auto follows = [&](int other, uint32_t call) {
        if (call > core().finished[pipe][other] && !(other == pipe && call == now)) throw Fault{race(other, pipe)};
    };
    follows(block.writer, block.written);
    if (access == Access::read) {
        block.read[pipe] = now;
        return;
    }
    for (int other = 0; other < PIPES; ++other) follows(other, block.read[other]);
    block.writer = pipe;
    block.written = now;
}

}  // namespace

void* allocate_global(size_t bytes) {
    Allocation allocation{std::vector<uint8_t>(bytes, NAN_BYTE), std::vector<Visits>(ceil_div(bytes, GRAIN))};
    uint8_t* start = allocation.bytes.data();
    allocations[start] = std::move(allocation);
    return start;
}

void free_global(void* memory) { allocations.erase(static_cast<uint8_t*>(memory)); }

uint8_t* touch(Global tensor, int64_t start, int64_t bytes, Access access) {
    const char* in_bounds = "a copy must stay inside its tensor in global memory";
    auto found = allocations.upper_bound(tensor.address);
    require(found != allocations.begin(), in_bounds);
    Allocation& allocation = (--found)->second;
    const int64_t first = tensor.address - found->first + start;
    require(first + bytes <= static_cast<int64_t>(allocation.bytes.size()), in_bounds);
    const uint32_t round = round_number();
    const int number = core().number;
    for (int64_t grain = first / GRAIN; grain < ceil_div(first + bytes, GRAIN); ++grain) {
        Visits& visits = allocation.grains[grain];
        const bool others_read = visits.read == round && visits.reader != number;
        require(visits.written != round && !(access == Access::write && others_read),
                "what is written in global memory needs SyncAll before any other access");
        if (access == Access::write) {
            visits.written = round;
        } else {
            visits.read = round;
            visits.reader = others_read ? MANY : number;
        }
    }
    return allocation.bytes.data() + first;
}

uint8_t* touch(Local tensor, Memory memory, int64_t start, int64_t bytes, Access access, int64_t alignment) {
    const Slot* slot = tensor.slot;
    const bool is_held =
        slot && slot->state != State::free && slot->state != State::queued && slot->state != State::stale;
    require(is_held, "a tensor may be used only while it is allocated or dequeued");
    require(slot->memory == memory, "an operand must lie in the memory that its call works on");
    require((slot->address + tensor.offset) % alignment == 0, "a local address must be aligned");
    require(tensor.offset + start + bytes <= slot->bytes, "a call must stay inside its local buffer");
    Bank& bank = core().banks[static_cast<int>(memory)];
    const int64_t first = slot->address + tensor.offset + start;
    for (int64_t block = first / BLOCK; block < ceil_div(first + bytes, BLOCK); ++block) {
        check_order(bank.blocks[block], access);
    }
    return bank.bytes.data() + first;
}

void fill_with_nan(const Slot& slot) {
    std::memset(core().banks[static_cast<int>(slot.memory)].bytes.data() + slot.address, NAN_BYTE, slot.bytes);
}

float load(const uint8_t* memory, Type type, int64_t position) {
    if (type == Type::f16) return reinterpret_cast<const _Float16*>(memory)[position];
    return reinterpret_cast<const float*>(memory)[position];
}

}  // namespace simulator
