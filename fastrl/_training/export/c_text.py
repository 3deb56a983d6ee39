"""The pieces of C that an exported header is made of."""

import re
import textwrap
from typing import Any

import numpy as np

from fastrl._utils.errors import FastRLError

_LARGEST_FLOAT = float(np.finfo(np.float32).max)
# A header gets only the functions that it calls. Each of these calls only those before it.
_FUNCTIONS = {
    "fastrl_copy": """
static inline void fastrl_copy(const float *x, float *y, int size) {
  for (int i = 0; i < size; i++) y[i] = x[i];
}""",
    "fastrl_clip": """
static inline float fastrl_clip(float x, float low, float high) {
  return x < low ? low : x > high ? high : x;
}""",
    "fastrl_sigmoid": """
static inline float fastrl_sigmoid(float x) { return 0.5f + 0.5f * tanhf(0.5f * x); }""",
    "fastrl_all_finite": """
static inline int fastrl_all_finite(const float *x, int size) {
  for (int i = 0; i < size; i++) {
    if (!isfinite(x[i])) return 0;
  }
  return 1;
}""",
    "fastrl_one_hot": """
/* Returns whether the value is one of the classes. */
static inline int fastrl_one_hot(float value, int first, int classes, float *y) {
  int found = 0;
  for (int i = 0; i < classes; i++) {
    const int is_it = value == (float)(first + i);
    y[i] = (float)is_it;
    found |= is_it;
  }
  return found;
}""",
    "fastrl_dot": """
static inline float fastrl_dot(const float *a, const float *b, int size) {
  /* Four sums let the processor overlap its additions. */
  float sums[4] = {0.0f, 0.0f, 0.0f, 0.0f};
  const int whole = size - size % 4;
  for (int i = 0; i < whole; i += 4) {
    for (int j = 0; j < 4; j++) sums[j] += a[i + j] * b[i + j];
  }
  for (int i = whole; i < size; i++) sums[0] += a[i] * b[i];
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}""",
    "fastrl_dense": """
static inline void fastrl_dense(const float *weight, const float *bias, const float *x, int inputs,
                                float *y, int outputs) {
  for (int i = 0; i < outputs; i++) {
    y[i] = fastrl_dot(weight + (long)i * inputs, x, inputs) + (bias ? bias[i] : 0.0f);
  }
}""",
    "fastrl_layer_norm": """
static inline void fastrl_layer_norm(const float *gain, const float *bias, float epsilon,
                                     const float *x, float *y, int size) {
  float mean = 0.0f, variance = 0.0f;
  for (int i = 0; i < size; i++) mean += x[i];
  mean /= (float)size;
  for (int i = 0; i < size; i++) variance += (x[i] - mean) * (x[i] - mean);
  const float scale = 1.0f / sqrtf(variance / (float)size + epsilon);
  for (int i = 0; i < size; i++) {
    y[i] = (x[i] - mean) * scale * (gain ? gain[i] : 1.0f) + (bias ? bias[i] : 0.0f);
  }
}""",
    "fastrl_add": """
static inline void fastrl_add(const float *x, float scale, float *y, int size) {
  for (int i = 0; i < size; i++) y[i] += scale * x[i];
}""",
    "fastrl_lstm": """
/* a and b are the gates' products with the input and with the last output. A state is the output
   followed by the cell. */
static inline void fastrl_lstm(const float *a, const float *b, const float *state, float *next,
                               int size) {
  for (int i = 0; i < size; i++) {
    const float input = fastrl_sigmoid(a[i] + b[i]);
    const float forget = fastrl_sigmoid(a[size + i] + b[size + i]);
    const float candidate = tanhf(a[2 * size + i] + b[2 * size + i]);
    const float output = fastrl_sigmoid(a[3 * size + i] + b[3 * size + i]);
    next[size + i] = forget * state[size + i] + input * candidate;
    next[i] = output * tanhf(next[size + i]);
  }
}""",
    "fastrl_gru": """
/* a and b are the gates' products with the input and with the state. */
static inline void fastrl_gru(const float *a, const float *b, const float *state, float *next,
                              int size) {
  for (int i = 0; i < size; i++) {
    const float reset = fastrl_sigmoid(a[i] + b[i]);
    const float update = fastrl_sigmoid(a[size + i] + b[size + i]);
    const float candidate = tanhf(a[2 * size + i] + reset * b[2 * size + i]);
    next[i] = candidate + update * (state[i] - candidate);
  }
}""",
    "fastrl_best_class": """
/* Of the logits from `first` on, the largest that both masks allow, or -1 if they allow none. */
static inline int fastrl_best_class(const float *logits, const float *mask, const float *observed,
                                    int first, int classes) {
  int best = -1;
  for (int i = 0; i < classes; i++) {
    if ((mask && mask[first + i] == 0.0f) || (observed && observed[first + i] == 0.0f)) continue;
    if (best < 0 || logits[first + i] > logits[first + best]) best = i;
  }
  return best;
}""",
    "fastrl_refuse": """
static inline int fastrl_refuse(float *action) {
  for (int i = 0; i < FASTRL_ACTION_SIZE; i++) action[i] = NAN;
  return 0;
}""",
}


def literal(value: Any) -> str:
    """The shortest text that C reads as the nearest float."""
    return f"{np.float32(min(max(float(value), -_LARGEST_FLOAT), _LARGEST_FLOAT))!s}f"


class Source:
    """The constant arrays of a header, and the statements of its main function."""

    def __init__(self) -> None:
        self.arrays: dict[str, str] = {}
        self.statements: list[str] = []
        self._names: dict[str, str] = {}

    def array(self, label: str, values: Any) -> str:
        """Defines an array, once for each label, and returns its name."""
        if label not in self._names:
            if not np.isfinite(values).all():
                raise FastRLError(f"the policy's {label} holds NaN or an infinity")
            name = "fastrl_" + re.sub(r"[\W_]+", "_", label, flags=re.ASCII)
            if name in self.arrays or name in _FUNCTIONS:
                name += f"_{len(self.arrays)}"
            flat = np.ravel(values).clip(-_LARGEST_FLOAT, _LARGEST_FLOAT).astype(np.float32)
            texts = flat.astype(str).tolist()
            rows = ("f, ".join(texts[i : i + 6]) for i in range(0, len(texts), 6))
            body = "f,\n    ".join(rows)
            self._names[label] = name
            self.arrays[name] = f"static const float {name}[{len(flat)}] = {{\n    {body}f}};"
        return self._names[label]

    def write(self, text: str) -> None:
        self.statements += textwrap.dedent(text).strip("\n").splitlines()

    def body(self) -> str:
        return textwrap.indent("\n".join(self.statements), "  ")

    def functions(self) -> str:
        """The functions that the statements need."""
        code, needed = self.body(), []
        for name, definition in reversed(_FUNCTIONS.items()):
            if f"{name}(" in code:
                code += definition
                needed.append(definition)
        return "\n".join(reversed(needed))
