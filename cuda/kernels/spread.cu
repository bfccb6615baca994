// Copies each row of a matrix to several rows of the result, which gives a token a row for each of
// its experts. A gather would read the token once for each of them; this reads it only once.
//
// Row r goes to the rows places[r * copies + j], for each j. A thread copies one piece of 16 bytes.

extern "C" __global__ void ltgemm_spread(const uint4* rows, const int* places, uint4* out,
                                         long long pieces, int pieces_per_row, int copies) {
  const long long index = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= pieces) return;
  const long long row = index / pieces_per_row, column = index % pieces_per_row;
  const uint4 piece = __ldg(rows + index);
  for (int j = 0; j < copies; ++j) {
    const long long place = __ldg(places + row * copies + j);
    out[place * pieces_per_row + column] = piece;
  }
}
