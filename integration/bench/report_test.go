package main

import "testing"

func TestSidesAreComparedByMedian(t *testing.T) {
	delay := measure{"delay", "ms"}
	b := &bench{result: &rowResult{}}
	for _, value := range []float64{30, 10, 20} {
		b.record(delay, "first", value)
	}
	for _, value := range []float64{9000, 40, 60, 20} {
		b.record(delay, "second", value)
	}
	b.result.compare()

	if s := b.summary(delay, "first"); s.Median != 20 || s.Ratio != 1 {
		t.Errorf("an odd number of samples: %+v", s)
	}
	if s := b.summary(delay, "second"); s.Median != 50 || s.Min != 20 || s.Max != 9000 || s.Ratio != 2.5 {
		t.Errorf("an even number of samples: %+v", s)
	}
}
