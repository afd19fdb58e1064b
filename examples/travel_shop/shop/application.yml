# Edit this while the shop runs: every process takes the new values within seconds.
seawall:
  circuitbreaker:
    configs:
      default:
        slidingWindowSize: 20
        minimumNumberOfCalls: 10
        permittedNumberOfCallsInHalfOpenState: 3
        waitDurationInOpenState: 5s
        slowCallDurationThreshold: 1s
        registerHealthIndicator: true
        shared: true # When one process opens a breaker, all do.
    instances:
      airline: {}
      hotel: {}
      bank: {}
      mail: {}

  timelimiter:
    configs:
      default:
        timeoutDuration: 2s
    instances:
      airline: {}
      hotel: {}
      bank: {}
      mail: {}

  ratelimiter:
    instances:
      airline: # The contract's quota, for all processes together.
        limitForPeriod: ${AIRLINE_QUOTA:50}
        limitRefreshPeriod: 1s
        timeoutDuration: 1s
        shared: true
        onStoreError: reject # Counting alone through an outage could pass the quota.

  retry:
    instances:
      fares: # A customer is waiting.
        maxAttempts: 2
        waitDuration: 100ms
      background: # Steps and jobs wait in the store, so they can afford to be patient.
        maxAttempts: 20
        waitDuration: 500ms
        enableExponentialBackoff: true
        exponentialBackoffMultiplier: 2
        exponentialMaxWaitDuration: 30s
        enableRandomizedWait: true

  last-good:
    instances:
      fares:
        key: arguments
        maxAge: 10m

  bulkhead:
    instances:
      site: # Requests beyond these get a 503 at once.
        maxConcurrentCalls: 100
