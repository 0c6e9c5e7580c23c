"""GEMM, C = C_in + A @ B, in the structure of BLIS (Van Zee and van de Geijn, 2015).

    parallel_for over blocks [mc, nc] of C                     partition.py
      for each kc along k                                      macrokernel.py
        pack B [kc, nc] into panels [kc, NR]; it stays in L2   float32.py, bfloat16.py, int16.py
        for each A_PANEL_ROWS of A, which stay in L1
          for each MR rows
            for each panel of B                                microkernel.py
              C [MR, NR], in registers, += A [MR, kc] @ B [kc, NR]

Products with few rows, as in decoding, are bound by memory bandwidth and use `gemv.py`.
"""
