/* Modules and their functions. A child process translates PTX, and its programs are kept on disk by their content. */
#include "driver.h"

#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* These are in the C that build.py writes. */
extern char *const translator_command[];
extern const char programs_folder[];

enum { DEFAULT_SHARED_BYTES = 48 << 10, PATH_BYTES = 4096 };

/* Programs are never freed: work that is still queued and the statistics point into them. */
typedef struct Program {
    struct Program *earlier;
    char *ptx;
    ModuleHeader *header;
} Program;

struct CUmod_st {
    const Program *program; /* NULL for a cubin */
    char *data;
    int function_count;
    CUfunction *functions;
};

static Program *programs;

static uint64_t fnv1a(const char *text) {
    uint64_t hash = 0xCBF29CE484222325;
    while (*text) hash = (hash ^ (unsigned char)*text++) * 0x100000001B3;
    return hash;
}

/* Reads all of a file, which it closes. A zero follows. */
static void *read_whole(int file) {
    off_t size = lseek(file, 0, SEEK_END);
    char *content = calloc(1, size + 1);
    if (pread(file, content, size, 0) != size) abort();
    return close(file), content;
}

static bool run_translator(const char *ptx, int output) {
    int input = memfd_create("ptx", MFD_CLOEXEC), status = 1;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    pid_t child;
    if (pwrite(input, ptx, strlen(ptx), 0) == (ssize_t)strlen(ptx) &&
        !posix_spawn(&child, *translator_command, &actions, NULL, translator_command, environ))
        (void)TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
    posix_spawn_file_actions_destroy(&actions);
    return close(input), status == 0;
}

static CUresult find_program(const char *ptx, const Program **found) {
    for (*found = programs; *found; *found = (*found)->earlier)
        if (!strcmp((*found)->ptx, ptx)) return CUDA_SUCCESS;
    char path[PATH_BYTES], partial[PATH_BYTES];
    snprintf(path, sizeof path, "%s/%016llx", programs_folder, (unsigned long long)fnv1a(ptx));
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) {
        snprintf(partial, sizeof partial, "%s/partial-XXXXXX", programs_folder);
        if ((file = mkostemp(partial, O_CLOEXEC)) < 0) return explain(CUDA_ERROR_UNKNOWN, "cannot write %s", partial);
        if (!run_translator(ptx, file)) {
            char *reason = read_whole(file);
            explain(CUDA_ERROR_INVALID_PTX, "the emulator refuses this PTX: %s", *reason ? reason : "see stderr");
            return free(reason), unlink(partial), CUDA_ERROR_INVALID_PTX;
        }
        rename(partial, path);
    }
    Program *program = malloc(sizeof *program);
    *program = (Program){programs, strdup(ptx), read_whole(file)};
    return *found = programs = program, CUDA_SUCCESS;
}

static const Kernel *find_kernel(const Program *program, const char *name) {
    const Kernel *kernel = (const Kernel *)((char *)(program->header + 1) + program->header->data_bytes);
    for (int left = program->header->kernel_count; left--; kernel = kernel_after(kernel))
        if (!strcmp(kernel->name, name)) return kernel;
    return NULL;
}

static void note_image(const char *kind, int architecture) {
    char word[32];
    snprintf(word, sizeof word, "%s%d", kind, architecture);
    note(word);
}

static CUresult load_cubin(CUmodule *module, const unsigned char *bytes) {
    /* The architecture is in a cubin's flags, whose layout depends on its ABI version. */
    int architecture = bytes[bytes[8] >= 8 ? 49 : 48], capability = emulator_settings.capability;
    if (!emulator_settings.accepts_cubins) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    REQUIRE(architecture / 10 == capability / 10 && architecture <= capability);
    note_image("cubin", architecture);
    return *module = make(sizeof **module), CUDA_SUCCESS;
}

/* The first driver that reads this version, by the release notes of the PTX ISA. */
static int first_driver_for(const char *version) {
    int major = atoi(version), minor = atoi(strchr(version, '.') + 1);
    return 1000 * (major + 4) + 10 * (major == 8 && minor >= 6 ? minor + 1 : minor);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    IN_CONTEXT; MAY_FAIL;
    REQUIRE((uintptr_t)image % 8 == 0);
    if (!strncmp(image, "\177ELF", 4)) return load_cubin(module, image);
    const char *target = strstr(image, ".target sm_"), *version = strstr(image, ".version ");
    REQUIRE(target && version);
    if (first_driver_for(version + strlen(".version ")) > emulator_settings.driver_version)
        return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    int architecture = atoi(target + strlen(".target sm_"));
    if (architecture > emulator_settings.capability)
        return explain(CUDA_ERROR_INVALID_PTX, "the PTX is for sm_%d, which is newer than the GPU", architecture);
    const Program *program;
    CUresult error = find_program(image, &program);
    if (error) return error;
    size_t size = program->header->data_bytes;
    char *data = memcpy(aligned_alloc(256, size / 256 * 256 + 256), program->header + 1, size);
    if (size) add_allocation((Allocation){data, size, false});
    *(*module = make(sizeof **module)) = (struct CUmod_st){.program = program, .data = data};
    return note_image("ptx", architecture), CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    IN_CONTEXT;
    REQUIRE(module);
    while (module->function_count) free(module->functions[--module->function_count]);
    remove_allocation(module->data);
    return free(module->functions), free(module->data), unmake(module);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    IN_CONTEXT; MAY_FAIL;
    REQUIRE(module);
    for (int index = 0; index < module->function_count; index++)
        if (!strcmp(module->functions[index]->kernel->name, name))
            return *function = module->functions[index], CUDA_SUCCESS;
    /* No machine code is run: a cubin's kernel stands for the one of its name in the latest PTX that has one. */
    const Program *program = module->program;
    if (!program) for (program = programs; program && !find_kernel(program, name);) program = program->earlier;
    const Kernel *kernel = program ? find_kernel(program, name) : NULL;
    if (!kernel) return explain(CUDA_ERROR_NOT_FOUND, "there is no PTX for a kernel %s", name);
    *(*function = malloc(sizeof **function)) =
        (struct CUfunc_st){kernel, program->ptx, module->data, DEFAULT_SHARED_BYTES - kernel->shared_bytes};
    module->functions = realloc(module->functions, (module->function_count + 1) * sizeof *function);
    return module->functions[module->function_count++] = *function, CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    IN_CONTEXT; MAY_FAIL;
    REQUIRE(function && attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value >= 0);
    int wanted = function->kernel->shared_bytes + value;
    if (wanted > most_shared_bytes())
        return explain(CUDA_ERROR_INVALID_VALUE, "%s wants %d bytes of shared memory, and a block can have %d",
                       function->kernel->name, wanted, most_shared_bytes());
    return function->most_dynamic_shared_bytes = value, CUDA_SUCCESS;
}
