/* Writing a file. Only the cache of OpenCL programs does that, so it is kept apart from system.h. */
#pragma once
#include "system.h"

#ifdef _WIN32

#if !__STDC_HOSTED__
enum { GENERIC_WRITE = 0x40000000, CREATE_NEW = 1, MOVEFILE_REPLACE_EXISTING = 1 };
int WriteFile(HANDLE file, const void *data, DWORD size, DWORD *written, void *overlapped);
int MoveFileExW(const wchar_t *from, const wchar_t *to, DWORD flags);
int DeleteFileW(const wchar_t *path);
#endif

/* Writes the new file `partial` and renames it, so that `path` gets all of the content or stays as it was. */
static void tk_replace_file(const char *path, const char *partial, const void *content, size_t size) {
    wchar_t *to = tk_wide_path(path), *from = tk_wide_path(partial);
    HANDLE file = to && from ? CreateFileW(from, GENERIC_WRITE, 0, NULL, CREATE_NEW, 0, NULL) : INVALID_HANDLE_VALUE;
    if (file != INVALID_HANDLE_VALUE) {
        DWORD written = 0;
        WriteFile(file, content, (DWORD)size, &written, NULL);
        if (!CloseHandle(file) || written != size || !MoveFileExW(from, to, MOVEFILE_REPLACE_EXISTING))
            DeleteFileW(from);
    }
    tk_release(to), tk_release(from);
}

#else

#if __STDC_HOSTED__
#include <stdio.h>
#else
#ifdef __APPLE__
enum { O_WRONLY = 1, O_CREAT = 0x200, O_EXCL = 0x800 };
#else
enum { O_WRONLY = 1, O_CREAT = 0100, O_EXCL = 0200 };
#endif
long write(int file, const void *data, size_t size);
int rename(const char *from, const char *to);
int unlink(const char *path);
#endif

/* Writes the new file `partial` and renames it, so that `path` gets all of the content or stays as it was. */
static void tk_replace_file(const char *path, const char *partial, const void *content, size_t size) {
    int file = open(partial, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
    if (file < 0) return;
    bool is_whole = (size_t)write(file, content, size) == size;
    if (close(file) || !is_whole || rename(partial, path)) unlink(partial);
}

#endif
