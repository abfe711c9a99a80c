// Structs that Python fills in by name. Each macro declares a type, and keeps the text of its declaration in the
// library, where `fields.py` reads it. So the C++ is the only place that states a field's name, type and position.
//
// A field is an Index, a double, a pointer, Rows, an ENUMERATION or a RECORD. All are whole 64-bit words.
// A declaration may stand in any file: beside its kernel, or in calls.h if several files need it.
#pragma once

#include "pool.h"

template <class T>
struct Rows {
    T* data;
    Index stride;
    T* operator[](Index row) const { return data + row * stride; }
};

// Thrown by a kernel that waited for another rank in vain.
struct RankLost {};

using Entry = void (*)(Pool&, const char* arguments);

// One link of a list that is made when the library is loaded.
struct Declaration {
    const char *kind, *name, *text;
    Index bytes;
    Entry entry;  // of a kernel
    const Declaration* next;

    static inline const Declaration* first = nullptr;

    Declaration(const char* kind, const char* name, const char* text, Index bytes, Entry entry = nullptr)
        : kind(kind), name(name), text(text), bytes(bytes), entry(entry), next(first) {
        first = this;
    }
};

template <class Call>
void execute(Pool& pool, const Call& call);

template <class Call>
void enter(Pool& pool, const char* arguments) {
    execute(pool, read<Call>(arguments));
}

// Python names a member in lower case.
#define ENUMERATION(Name, ...)               \
    enum class Name : Index { __VA_ARGS__ }; \
    inline const Declaration declared##Name("enumeration", #Name, #__VA_ARGS__, sizeof(Name))

#define RECORD(Name, ...) \
    struct Name {         \
        __VA_ARGS__       \
    };                    \
    inline const Declaration declared##Name("record", #Name, #__VA_ARGS__, sizeof(Name))

// The arguments of `template <> void execute(Pool&, const Name&)`, which some file must define.
#define KERNEL(Name, ...)                       \
    struct Name {                               \
        __VA_ARGS__                             \
    };                                          \
    template <>                                 \
    void execute(Pool& pool, const Name& call); \
    inline const Declaration declared##Name("kernel", #Name, #__VA_ARGS__, sizeof(Name), enter<Name>)
