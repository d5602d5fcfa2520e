/* The state of the simulated chip.
 *
 * Every call takes effect at once, but is checked as if the pipes ran freely. Each pipe has a vector clock, which
 * says what is sure to have finished before its next call starts. Flags, queues and barriers advance those clocks,
 * and each block of local memory remembers who wrote and read it.
 */
#pragma once

#include <array>
#include <deque>
#include <vector>

#include "simulator.h"

namespace simulator {

constexpr int64_t BLOCK = 32;
constexpr int PIPES = static_cast<int>(Pipe::ALL);
using Clock = std::array<uint32_t, PIPES>;

enum class Memory { unified, l1, l0a, l0b, l0c };
enum class State { free, allocated, queued, dequeued, temporary, stale };
enum class Access { read, write };

struct Slot {
    Position position;
    Memory memory;
    int64_t address, bytes;
    State state;
    Clock signal{}; /* Of the pipe that last handed it on. */
};

struct Queue {
    Position position;
    size_t depth;
    std::vector<Slot*> slots;
    std::deque<Slot*> waiting;
    size_t next = 0;
};

struct History {
    int writer = 0;
    uint32_t written = 0;
    Clock read{};
};

struct Bank {
    std::vector<uint8_t> bytes;
    std::vector<History> blocks;
    int64_t used = 0;
};

struct Core {
    bool is_vector;
    int64_t index;
    int number; /* Among the cores of both kinds. */
    Clock issued{};
    std::array<Clock, PIPES> finished{};
    std::deque<Clock> flags;
    bool has_pipe = false;
    std::array<Bank, 5> banks;
    std::deque<Slot> slots;
    std::deque<Queue> queues;
    Pipe pipe = Pipe::S; /* That of the call in progress. */
};

struct Fault {
    const char* rule;
};

inline void require(bool holds, const char* rule) {
    if (!holds) throw Fault{rule};
}

inline int64_t bytes_of(Type type) { return type == Type::f16 ? 2 : type == Type::u8 ? 1 : 4; }
inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* cores.cpp */
Core& core();
uint32_t round_number(); /* It differs after each meeting of the cores, and in each launch. */
void start_call(Pipe pipe, bool on_vector_core);
Clock signal(Pipe from);
void wait(Pipe pipe, const Clock& signal);

/* memory.cpp. Each checks an access by the call in progress, and gives the bytes. */
uint8_t* touch(Local tensor, Memory memory, int64_t start, int64_t bytes, Access access, int64_t alignment = BLOCK);
uint8_t* touch(Global tensor, int64_t start, int64_t bytes, Access access);
void fill_with_nan(const Slot& slot);
float load(const uint8_t* memory, Type type, int64_t position);

}  // namespace simulator
