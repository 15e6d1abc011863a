// The few functions of Python's that are needed. __init__.py fills them in, so nothing needs Python's headers.
//
// A function that calls them must hold the GIL. If one of them fails, ctypes raises its error afterwards.

#include "common.h"

typedef struct Object Object;

typedef struct {
    Object *PyByteArray_Type;
    char *(*PyByteArray_AsString)(Object *);
    Object *(*PyByteArray_FromStringAndSize)(const u8 *, ptrdiff_t);
    int (*PyByteArray_Resize)(Object *, ptrdiff_t);
    ptrdiff_t (*PyByteArray_Size)(Object *);
    Object *PyBytes_Type;
    int (*PyBytes_AsStringAndSize)(Object *, char **, ptrdiff_t *);
    Object *(*PyList_GetItem)(Object *, ptrdiff_t);
    int (*PyList_SetItem)(Object *, ptrdiff_t, Object *);
    int (*PyObject_IsInstance)(Object *, Object *);
    const char *(*PyUnicode_AsUTF8AndSize)(Object *, ptrdiff_t *);
    ptrdiff_t (*PyUnicode_GetLength)(Object *);
    void (*Py_DecRef)(Object *);
} Python;

extern EXPORTED Python python;
