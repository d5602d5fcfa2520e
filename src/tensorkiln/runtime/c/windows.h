/* Windows 10 and later. */
#pragma once
#define TK_HAS_THREADS

#if __STDC_HOSTED__

#include <malloc.h>
#include <windows.h>

#else /* The pinned compiler is given no system headers, so 64-bit Windows is spelled out. */

enum { FILE_SHARE_READ = 1, FILE_SHARE_DELETE = 4, OPEN_EXISTING = 3, FILE_MAP_READ = 4, CP_UTF8 = 65001 };
enum { PAGE_READONLY = 2, PAGE_READWRITE = 4, MEM_COMMIT = 0x1000, MEM_RESERVE = 0x2000, MEM_RELEASE = 0x8000 };
#define GENERIC_READ 0x80000000
#define INFINITE 0xFFFFFFFF
#define INVALID_HANDLE_VALUE ((HANDLE)-1)

typedef void *HANDLE;
typedef uint32_t DWORD;
typedef struct { int64_t QuadPart; } LARGE_INTEGER;
typedef struct { void *opaque; } SRWLOCK;
typedef struct { void *opaque; } CONDITION_VARIABLE;

void *_aligned_malloc(size_t size, size_t alignment);
void _aligned_free(void *memory);
void *VirtualAlloc(void *address, size_t size, DWORD type, DWORD protection);
int VirtualFree(void *address, size_t size, DWORD type);

int MultiByteToWideChar(unsigned page, DWORD flags, const char *text, int length, wchar_t *wide, int room);
HANDLE CreateFileW(const wchar_t *path, DWORD access, DWORD sharing, void *security, DWORD disposition, DWORD flags,
                   HANDLE template_file);
int GetFileSizeEx(HANDLE file, LARGE_INTEGER *size);
HANDLE CreateFileMappingW(HANDLE file, void *security, DWORD protection, DWORD high, DWORD low, const wchar_t *name);
void *MapViewOfFile(HANDLE section, DWORD access, DWORD high, DWORD low, size_t size);
int UnmapViewOfFile(const void *address);
int CloseHandle(HANDLE handle);

int QueryPerformanceCounter(LARGE_INTEGER *ticks);
int QueryPerformanceFrequency(LARGE_INTEGER *ticks_per_second);
int SwitchToThread(void);
HANDLE CreateThread(void *security, size_t stack, DWORD (*start)(void *), void *argument, DWORD flags, DWORD *id);
DWORD WaitForSingleObject(HANDLE handle, DWORD milliseconds);
void AcquireSRWLockExclusive(SRWLOCK *lock);
void ReleaseSRWLockExclusive(SRWLOCK *lock);
int SleepConditionVariableSRW(CONDITION_VARIABLE *condition, SRWLOCK *lock, DWORD milliseconds, DWORD flags);
void WakeAllConditionVariable(CONDITION_VARIABLE *condition);

#endif

static void *tk_acquire(size_t size) { return _aligned_malloc(size, TK_SEPARATION); }
static void tk_release(void *memory) { _aligned_free(memory); }

/* Zeroed. */
static tk_mapping tk_map_pages(size_t size) {
    return (tk_mapping){VirtualAlloc(NULL, size, MEM_COMMIT | MEM_RESERVE, PAGE_READWRITE), size};
}

static void tk_unmap_pages(tk_mapping pages) { VirtualFree(pages.address, 0, MEM_RELEASE); }

/* For the caller to release, or NULL. */
static wchar_t *tk_wide_path(const char *utf8_path) {
    int length = MultiByteToWideChar(CP_UTF8, 0, utf8_path, -1, NULL, 0);
    wchar_t *path = length > 0 ? tk_acquire((size_t)length * sizeof *path) : NULL;
    if (path) MultiByteToWideChar(CP_UTF8, 0, utf8_path, -1, path, length);
    return path;
}

static HANDLE tk_open_file(const char *utf8_path) {
    wchar_t *path = tk_wide_path(utf8_path);
    if (!path) return INVALID_HANDLE_VALUE;
    HANDLE file = CreateFileW(path, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL, OPEN_EXISTING, 0, NULL);
    tk_release(path);
    return file;
}

/* False if the file cannot be read. An empty one gets no address. */
static bool tk_map_file(const char *path, tk_mapping *mapping) {
    HANDLE file = tk_open_file(path);
    if (file == INVALID_HANDLE_VALUE) return false;
    LARGE_INTEGER size = {.QuadPart = -1};
    GetFileSizeEx(file, &size);
    HANDLE section = size.QuadPart > 0 ? CreateFileMappingW(file, NULL, PAGE_READONLY, 0, 0, NULL) : NULL;
    *mapping = (tk_mapping){section ? MapViewOfFile(section, FILE_MAP_READ, 0, 0, 0) : NULL, (size_t)size.QuadPart};
    if (section) CloseHandle(section);
    CloseHandle(file);
    return mapping->address || size.QuadPart == 0;
}

static void tk_unmap_file(tk_mapping file) { UnmapViewOfFile(file.address); }

/* In nanoseconds. */
static int64_t tk_now(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return ticks.QuadPart / rate.QuadPart * 1000000000 + ticks.QuadPart % rate.QuadPart * 1000000000 / rate.QuadPart;
}

static void tk_yield(void) { SwitchToThread(); }

/* There is no fork to notice. */
static int tk_process(void) { return 0; }

typedef HANDLE tk_thread;
typedef DWORD tk_thread_result;

static bool tk_start(tk_thread *thread, tk_thread_result (*body)(void *), void *argument) {
    return (*thread = CreateThread(NULL, 0, body, argument, 0, NULL)) != NULL;
}

static void tk_join(tk_thread thread) {
    WaitForSingleObject(thread, INFINITE);
    CloseHandle(thread);
}

/* Both parts start as zeros, and hold nothing that must be given back. */
typedef struct {
    SRWLOCK lock;
    CONDITION_VARIABLE condition;
} tk_monitor;

static void tk_monitor_create(tk_monitor *monitor) { *monitor = (tk_monitor){0}; }
static void tk_monitor_destroy(tk_monitor *monitor) { (void)monitor; }
static void tk_lock(tk_monitor *monitor) { AcquireSRWLockExclusive(&monitor->lock); }
static void tk_unlock(tk_monitor *monitor) { ReleaseSRWLockExclusive(&monitor->lock); }
static void tk_broadcast(tk_monitor *monitor) { WakeAllConditionVariable(&monitor->condition); }

static void tk_wait(tk_monitor *monitor) {
    SleepConditionVariableSRW(&monitor->condition, &monitor->lock, INFINITE, 0);
}
