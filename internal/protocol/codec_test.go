package protocol

import (
	"errors"
	"reflect"
	"testing"
	"time"
)

func TestDecodeTellsMalformedFromNewer(t *testing.T) {
	for data, want := range map[string]error{
		`{"v":1}`:                     nil,
		`{"controller":"a", "v": 1}`:  nil,
		`{"v":1,"addedLater":true}`:   nil,
		`{"v":2,"controller":["a"]}`:  ErrNewerFormat,
		`{"v":10,"controller":"a"}`:   ErrNewerFormat,
		`{"controller":"a"}`:          ErrMalformed,
		`{"v":1,"controller":7}`:      ErrMalformed,
		`{"v":1,"controller":"cut sh`: ErrMalformed,
		``:                            ErrMalformed,
	} {
		if _, err := Decode[Forget]([]byte(data)); !errors.Is(err, want) {
			t.Errorf("%s: got %v, want %v", data, err, want)
		}
	}
}

// These bytes are in users' streams. A change that fails this test needs a new version and a migration.
func TestStoredFormatOneStillOpens(t *testing.T) {
	at := time.Date(2027, 1, 2, 3, 4, 5, 0, time.UTC)
	theme := Ref{Group: "example.com", Version: "v1", Kind: "Theme"}
	opens(t, `{"v":1,"controller":"sites","key":{"namespace":"n","name":"a"},"state":"Retrying",`+
		`"missing":[{"group":"example.com","version":"v1","kind":"Theme"}],"retryAt":"2027-01-02T03:04:05Z",`+
		`"timerAt":"2027-01-02T03:04:05Z","attempts":3,"error":"oops","uid":"u","generation":2,"traceparent":"t"}`,
		KeyRecord{
			Controller: "sites", Key: Key{"n", "a"}, State: KeyRetrying, Missing: []Ref{theme}, RetryAt: at, TimerAt: at,
			Attempts: 3, Error: "oops", UID: "u", Generation: 2, Trace: "t",
		})
	opens(t, `{"v":1,"name":"themes","digest":"d","sources":[{"role":"For","ref":{"group":"example.com","version":"v1","kind":"Theme"},"routed":true}],`+
		`"claim":{"path":"spec.x","values":["y"]},"concurrency":1,"lease":2000000000,"minBackoff":1,"maxBackoff":2,`+
		`"claimedSince":"2027-01-02T03:04:05Z","finalizers":["f"]}`,
		ControllerRecord{ClaimedSince: at, Finalizers: []string{"f"}, Controller: Controller{
			Name: "themes", Digest: "d", Sources: []Source{{For, theme, true}}, Claim: &Claim{"spec.x", []string{"y"}},
			Concurrency: 1, Lease: 2 * time.Second, MinBackoff: 1, MaxBackoff: 2,
		}})
	opens(t, `{"v":1,"type":"added","group":"example.com","version":"v1","resource":"themes","epoch":7,"watch":1,"sequence":2,`+
		`"object":{"name":"a","uid":"u","resourceVersion":"9"}}`,
		Event{
			Type: Added, KindID: KindID{"example.com", "v1", "themes"}, Epoch: 7, Watch: 1, Sequence: 2,
			Object: Object{Key: Key{Name: "a"}, UID: "u", ResourceVersion: "9"},
		})
	opens(t, `{"v":1,"type":"kind","group":"example.com","version":"v1","resource":"themes","kind":"Theme","uid":"u",`+
		`"state":"Established","watch":1,"epoch":7,"revision":3}`,
		KindEvent{Type: Lifecycle, Epoch: 7, Revision: 3, Kind: Kind{
			KindID: KindID{"example.com", "v1", "themes"}, Kind: "Theme", UID: "u", Condition: Condition{State: Established}, Watch: 1,
		}})
}

func opens[M any](t *testing.T, stored string, want M) {
	t.Helper()
	if got, err := Decode[M]([]byte(stored)); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v; want %+v", got, err, want)
	}
	if got := string(Encode(want)); got != stored {
		t.Errorf("writes %s\nwant   %s", got, stored)
	}
}
