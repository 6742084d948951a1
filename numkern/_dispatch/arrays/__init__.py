"""The arrays of a call: their kinds, dtypes and axes, and `out=`."""
