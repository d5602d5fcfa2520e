/* A launch runs core after core, each in a fibre, until it ends or waits for the others. */
#include <ucontext.h>

#include <algorithm>
#include <memory>

#include "machine.h"

namespace simulator {

int64_t cube_cores = 3;

namespace {

constexpr size_t STACK_BYTES = 1 << 20;

struct Fibre {
    Core core;
    ucontext_t context;
    std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
    bool has_ended = false;
};

struct Launch {
    int64_t blocks;
    void (*kernel)(void*);
    void* arguments;
    KernelType type = KernelType::vector;
    std::deque<Fibre> fibres;
    Fibre* running = nullptr;
    ucontext_t scheduler;
};

Launch* current;
const char* broken_rule;
uint32_t rounds;

void run_fibre() {
    try {
        current->kernel(current->arguments);
    } catch (const Fault& fault) {
        broken_rule = fault.rule;
    }
    current->running->has_ended = true;
}

void add_core(bool is_vector, int64_t index) {
    Fibre& fibre = current->fibres.emplace_back();
    fibre.core.is_vector = is_vector;
    fibre.core.index = index;
    fibre.core.number = current->fibres.size();
    getcontext(&fibre.context);
    fibre.context.uc_stack = {fibre.stack.get(), 0, STACK_BYTES};
    fibre.context.uc_link = &current->scheduler;
    makecontext(&fibre.context, run_fibre, 0);
}

}  // namespace

void launch(int64_t blocks, void (*kernel)(void*), void* arguments) {
    Launch launch{blocks, kernel, arguments};
    current = &launch;
    broken_rule = blocks < 1 ? "a launch needs a block" : nullptr;
    add_core(true, 0); /* It adds the others, when it declares the kernel's type. */
    for (size_t ended = 0; ended == 0 && !broken_rule;) {
        ++rounds;
        for (size_t n = 0; n < launch.fibres.size() && !broken_rule; ++n) {
            launch.running = &launch.fibres[n];
            swapcontext(&launch.scheduler, &launch.running->context);
            ended += launch.running->has_ended;
        }
        if (!broken_rule && ended != 0 && ended != launch.fibres.size()) broken_rule = "every core must reach SyncAll";
    }
}

void declare(KernelType type) {
    if (core().number != 1) return;
    current->type = type;
    const bool is_mixed = type == KernelType::mixed;
    for (int64_t index = 1; index < current->blocks * (is_mixed ? 2 : 1); ++index) add_core(true, index);
    for (int64_t index = 0; is_mixed && index < current->blocks; ++index) add_core(false, index);
}

void meet(bool only_vector_cores) {
    const bool is_mixed = current->type == KernelType::mixed;
    require(current->type != KernelType::vector && only_vector_cores != is_mixed,
            "SyncAll must suit the kernel's type");
    require(current->blocks <= cube_cores * (is_mixed ? 1 : 2), "SyncAll needs a real core for every block");
    barrier(Pipe::ALL);
    swapcontext(&current->running->context, &current->scheduler);
}

const char* fault() { return broken_rule; }
Core& core() { return current->running->core; }
uint32_t round_number() { return rounds; }
bool is_vector_core() { return core().is_vector; }
int64_t block_index() { return core().index; }
int64_t block_count() { return current->blocks; }

void start_call(Pipe pipe, bool on_vector_core) {
    require(core().is_vector == on_vector_core, "a call must run on the kind of core that has its unit");
    core().pipe = pipe;
    ++core().issued[static_cast<int>(pipe)];
    /* The scalar unit issues every call, and finishes its own at once. */
    wait(pipe, signal(Pipe::S));
}

Clock signal(Pipe from) {
    const int pipe = static_cast<int>(from);
    Clock clock = core().finished[pipe];
    clock[pipe] = core().issued[pipe];
    return clock;
}

void wait(Pipe pipe, const Clock& signal) {
    Clock& clock = core().finished[static_cast<int>(pipe)];
    for (int other = 0; other < PIPES; ++other) clock[other] = std::max(clock[other], signal[other]);
}

void barrier(Pipe pipe) {
    if (pipe == Pipe::ALL) {
        core().finished.fill(core().issued);
    } else {
        wait(pipe, signal(pipe));
    }
}

void set_flag(Pipe from) {
    require(core().flags.empty(), "a flag must be waited for before it is set again");
    core().flags.push_back(signal(from));
}

void wait_flag(Pipe to) {
    require(!core().flags.empty(), "a flag must be set before it is waited for");
    wait(to, core().flags.front());
    core().flags.pop_front();
}

}  // namespace simulator
