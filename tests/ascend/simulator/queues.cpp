/* TPipe's allocator, and the queues that hand buffers from one pipe to the next and back. */
#include <algorithm>
#include <exception>

#include "machine.h"

namespace simulator {
namespace {

struct Route {
    Memory memory;
    Pipe producer, consumer;
};

constexpr Route ROUTES[] = {
    {Memory::unified, Pipe::MTE2, Pipe::V}, {Memory::unified, Pipe::V, Pipe::MTE3}, {Memory::unified, Pipe::V, Pipe::V},
    {Memory::l1, Pipe::MTE2, Pipe::MTE1},   {Memory::l1, Pipe::MTE2, Pipe::MTE1},   {Memory::l0a, Pipe::MTE1, Pipe::M},
    {Memory::l0b, Pipe::MTE1, Pipe::M},     {Memory::l0c, Pipe::M, Pipe::FIX},
}; /* By position. */
constexpr int64_t CAPACITIES[] = {192 << 10, 512 << 10, 64 << 10, 64 << 10, 128 << 10}; /* By memory. */

const Route& route(const Queue* queue) {
    require(queue != nullptr, "a queue needs InitBuffer before it is used");
    return ROUTES[static_cast<int>(queue->position)];
}

bool owns(const Queue* queue, const Slot* slot) { return std::count(queue->slots.begin(), queue->slots.end(), slot); }

}  // namespace

void open_pipe() {
    require(!core().has_pipe, "a kernel has one TPipe at a time");
    core().has_pipe = true;
}

void close_pipe() {
    core().has_pipe = false;
    if (std::uncaught_exceptions() != 0) return;
    for (Slot& slot : core().slots) {
        const bool is_idle = slot.state == State::free || slot.state == State::temporary || slot.state == State::stale;
        require(is_idle, "every tensor must be freed");
        slot.state = State::stale;
    }
    for (Bank& bank : core().banks) bank.used = 0;
    barrier(Pipe::ALL);
}

Queue* new_queue(Position position, int depth, int copies, int64_t bytes) {
    Queue& queue = core().queues.emplace_back(Queue{position, static_cast<size_t>(depth)});
    const Memory memory = route(&queue).memory;
    Bank& bank = core().banks[static_cast<int>(memory)];
    bytes = ceil_div(bytes, BLOCK) * BLOCK;
    for (int copy = 0; copy < copies; ++copy) {
        const State state = depth == 0 ? State::temporary : State::free;
        queue.slots.push_back(&core().slots.emplace_back(Slot{position, memory, bank.used, bytes, state}));
        bank.used += bytes;
        require(bank.used <= CAPACITIES[static_cast<int>(memory)], "the buffers must fit their memory");
        bank.bytes.resize(std::max<size_t>(bank.bytes.size(), bank.used));
        bank.blocks.resize(bank.bytes.size() / BLOCK);
        fill_with_nan(*queue.slots.back());
    }
    int all = 0, with_flags = 0;
    for (const Slot& slot : core().slots) {
        const Route& other = ROUTES[static_cast<int>(slot.position)];
        const bool shares_flags = other.producer == route(&queue).producer && other.consumer == route(&queue).consumer;
        all += slot.state != State::stale;
        with_flags += slot.state != State::stale && slot.state != State::temporary && shares_flags;
    }
    require(with_flags <= 8, "the queues between two pipes have at most 8 buffers");
    require(all <= 64, "a kernel has at most 64 buffers");
    return &queue;
}

Slot* temporary(Queue* queue) {
    route(queue);
    return queue->slots[0];
}

Slot* allocate(Queue* queue) {
    const Pipe producer = route(queue).producer;
    for (size_t tries = 0; tries < queue->slots.size(); ++tries) {
        Slot* slot = queue->slots[queue->next++ % queue->slots.size()];
        if (slot->state == State::free) {
            slot->state = State::allocated;
            wait(producer, slot->signal);
            fill_with_nan(*slot);
            return slot;
        }
    }
    throw Fault{"AllocTensor needs a free buffer"};
}

void enqueue(Queue* queue, Slot* slot) {
    const Pipe producer = route(queue).producer;
    require(owns(queue, slot) && slot->state == State::allocated, "EnQue takes a tensor that its queue allocated");
    require(queue->waiting.size() < queue->depth, "a queue holds no more than its depth");
    slot->state = State::queued;
    slot->signal = signal(producer);
    queue->waiting.push_back(slot);
}

Slot* dequeue(Queue* queue) {
    const Pipe consumer = route(queue).consumer;
    require(!queue->waiting.empty(), "DeQue needs a tensor in the queue");
    Slot* slot = queue->waiting.front();
    queue->waiting.pop_front();
    slot->state = State::dequeued;
    wait(consumer, slot->signal);
    return slot;
}

void release(Queue* queue, Slot* slot) {
    const Pipe consumer = route(queue).consumer;
    const bool is_held = owns(queue, slot) && (slot->state == State::allocated || slot->state == State::dequeued);
    require(is_held, "FreeTensor takes a tensor that its queue has given out");
    slot->state = State::free;
    slot->signal = signal(consumer);
}

}  // namespace simulator
