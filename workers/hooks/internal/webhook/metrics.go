package webhook

import (
	"net/http"
	"net/url"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
)

// series are the metrics of one kind of hook, under the names that Metacontroller's dashboards use.
type series struct {
	requests           *prometheus.CounterVec
	inFlight           *prometheus.GaugeVec
	duration, dns, tls *prometheus.HistogramVec
}

var seriesByHook = sync.OnceValue(func() map[string]series {
	all := map[string]series{}
	for _, hook := range []string{"sync", "finalize", "customize"} {
		prefix := "metacontroller_" + hook + "_"
		labels := func(more ...string) []string { return append(more, "url", "controller_name", "controller_type") }
		histogram := func(name, help, label string) *prometheus.HistogramVec {
			return prometheus.NewHistogramVec(prometheus.HistogramOpts{Name: prefix + name + "_duration_histogram_seconds", Help: help}, labels(label))
		}
		s := series{
			requests: prometheus.NewCounterVec(prometheus.CounterOpts{Name: prefix + "requests_total", Help: "Replies from the hook."}, labels("code", "method")),
			inFlight: prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: prefix + "in_flight_requests", Help: "Requests that await a reply."}, labels()),
			duration: histogram("request", "Time until the hook replied.", "method"),
			dns:      histogram("dns", "Time from a request's start to each step of its DNS lookup.", "event"),
			tls:      histogram("tls", "Time from a request's start to each step of its TLS handshake.", "event"),
		}
		metrics.Registry.MustRegister(s.requests, s.inFlight, s.duration, s.dns, s.tls)
		all[hook] = s
	}
	return all
})

func instrument(next http.RoundTripper, hook string, address *url.URL, options Options) http.RoundTripper {
	public := url.URL{Scheme: address.Scheme, Host: address.Host, Path: address.Path}
	labels := prometheus.Labels{"url": public.String(), "controller_name": options.ControllerName, "controller_type": options.ControllerKind}
	s := seriesByHook()[hook]
	step := func(histogram *prometheus.HistogramVec, event string) func(float64) {
		return histogram.MustCurryWith(labels).WithLabelValues(event).Observe
	}
	next = promhttp.InstrumentRoundTripperDuration(s.duration.MustCurryWith(labels), next)
	next = promhttp.InstrumentRoundTripperTrace(&promhttp.InstrumentTrace{
		DNSStart:          step(s.dns, "dns_start"),
		DNSDone:           step(s.dns, "dns_done"),
		TLSHandshakeStart: step(s.tls, "tls_handshake_start"),
		TLSHandshakeDone:  step(s.tls, "tls_handshake_done"),
	}, next)
	next = promhttp.InstrumentRoundTripperCounter(s.requests.MustCurryWith(labels), next)
	return promhttp.InstrumentRoundTripperInFlight(s.inFlight.With(labels), next)
}

// ForgetMetrics drops the series of a controller that has stopped.
func ForgetMetrics(controllerKind, controllerName string) {
	labels := prometheus.Labels{"controller_name": controllerName, "controller_type": controllerKind}
	for _, s := range seriesByHook() {
		for _, vector := range []*prometheus.MetricVec{s.requests.MetricVec, s.inFlight.MetricVec, s.duration.MetricVec, s.dns.MetricVec, s.tls.MetricVec} {
			vector.DeletePartialMatch(labels)
		}
	}
}
